"""From texts, chats, images and sounds to the requests that the engine takes."""
