"""How a worker saves its state, and takes over a run that has begun without it."""
