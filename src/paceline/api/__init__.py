"""What a script calls: `join` and `Run`."""
