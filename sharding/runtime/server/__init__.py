"""`shardc serve`: OpenAI's HTTP API over the engine."""
