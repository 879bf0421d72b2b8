"""The checks on a script, which docs/checks.md describes."""
