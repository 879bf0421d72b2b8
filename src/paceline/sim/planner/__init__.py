"""Predicts which strategy and codec suit a cluster, from a few seconds of the script.

`probe` and `costs` measure, in a process of their own. `splits` plans a model that is split.
"""
