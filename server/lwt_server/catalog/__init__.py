"""From what a user names to the models that are served."""
