"""Checkpoints and the coordinator's journal, as they lie on disk."""
