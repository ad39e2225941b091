"""Says whether shards are right, and why not."""
