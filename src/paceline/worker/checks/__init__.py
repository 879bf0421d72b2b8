"""The checks on a script, which docs/data.md and docs/loop.md describe."""
