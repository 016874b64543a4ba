"""A model folder's `config.json`, for each family."""
