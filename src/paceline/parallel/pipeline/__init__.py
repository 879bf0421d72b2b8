"""Pipelines: each process holds some layers, and micro-batches pass through them."""
