"""Averaging weights in the background, for the strategies of `strategies.background`."""
