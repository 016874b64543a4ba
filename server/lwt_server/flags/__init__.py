"""Reads what an operator sets. A value is understood whole, or is refused with the cause."""
