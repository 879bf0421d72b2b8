"""Starting a run's processes, here or through agents, so that none outlives the launcher."""
