"""The release number, on its own so that reading it imports nothing."""

__version__ = "0.2.0"
