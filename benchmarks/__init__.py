"""Timings, and the models and servers that they run on."""
