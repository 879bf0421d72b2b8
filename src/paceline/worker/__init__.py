"""A worker: its way through a pass, and its link to the coordinator."""
