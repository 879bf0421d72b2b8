"""Split models against unsplit ones and their peers: python -m benchmarks.parallel [SECTION ...]."""
