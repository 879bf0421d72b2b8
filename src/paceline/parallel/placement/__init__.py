"""Where to cut a model, and which device holds each stage. Nothing here imports torch."""
