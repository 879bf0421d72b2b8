"""A worker that is a group of processes, each with a share of the model."""
