"""What lets a run outlive its coordinator. Only `files` and `etcd` do any I/O."""
