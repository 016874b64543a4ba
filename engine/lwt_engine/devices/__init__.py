"""Finds a device, opens its back end, and sizes an engine for it."""
