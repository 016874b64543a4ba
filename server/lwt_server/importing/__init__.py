"""Converts an LWT checkpoint of unknown names and wiring. Only this package may import torch."""
