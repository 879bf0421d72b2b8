"""A whole cluster in one process: the real coordinator and a real store, in virtual time."""
