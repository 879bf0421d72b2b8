"""Describing a cluster: how fast its workers are, their links, and when they come and go."""
