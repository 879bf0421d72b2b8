"""Allreduce through a codec: every worker talks to the others, and steps all weights."""
