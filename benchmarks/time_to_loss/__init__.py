"""The time to the held-out loss that one machine ends with, on hosts that are far apart."""
