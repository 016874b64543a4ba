"""The engine's own process, which the server starts."""
