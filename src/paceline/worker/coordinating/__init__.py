"""Runs the coordinator on real sockets and a real clock."""
