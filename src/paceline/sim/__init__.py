"""Runs a script against a described cluster: real gradients, virtual time."""
