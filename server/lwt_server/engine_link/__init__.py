"""Starts the engine's process, and talks to it."""
