"""One step: choose its tokens, run the model on them, and sample."""
