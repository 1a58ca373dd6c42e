"""What a traced model says of itself: its weights, its state and how to split them."""
