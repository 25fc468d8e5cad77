"""OpenAI's HTTP API over the engine. `attnlib serve` is its interface."""
