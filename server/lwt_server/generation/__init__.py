"""A job goes to the engine, and its tokens come back as deltas of text."""
