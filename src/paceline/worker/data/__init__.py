"""The order of the samples, and how a worker loads its pieces of them."""
