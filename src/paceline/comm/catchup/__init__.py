"""How a joiner catches up with an allreduce, with or without a codec, while the others train."""
