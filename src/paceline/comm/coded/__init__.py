"""Allreduce through a codec: every worker talks to the others by gloo, and steps all weights."""
