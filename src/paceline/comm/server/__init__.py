"""Parameter servers: workers push gradients to shards, and pull the weights that they make."""
