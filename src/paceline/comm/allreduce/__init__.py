"""Allreduce: gradients are summed in shared memory inside a host, and then between hosts."""
