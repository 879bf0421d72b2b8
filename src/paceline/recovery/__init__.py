"""Checkpoints, the transfer of state to a joiner, and the coordinator's journal."""
