"""The server policies against each other, and the simulator against live runs."""
