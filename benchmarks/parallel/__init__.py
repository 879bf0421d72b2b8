"""Split models against their peers: python -m benchmarks.parallel [SECTION ...]."""
