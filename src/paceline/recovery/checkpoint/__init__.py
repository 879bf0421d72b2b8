"""Checkpoints on disk. Their format is described in docs/run-folder.md."""
