"""One module for each model family, and checkpoint loading."""
