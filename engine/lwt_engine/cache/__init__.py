"""What outlives a request: snapshots of states, and resuming from them."""
