"""A request's body becomes a plan, and the plan a running reply."""
