"""Checks, times and traces an engine on the machine that runs it."""
