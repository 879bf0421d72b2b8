"""Allreduce: gradients are summed in shared memory inside a host, and by gloo or NCCL between."""
