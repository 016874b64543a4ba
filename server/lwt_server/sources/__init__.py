"""From what a user names to folders that the engine can load."""
