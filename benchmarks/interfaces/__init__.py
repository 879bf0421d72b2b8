"""One task through each interface of paceline, against the same interface of DDP."""
