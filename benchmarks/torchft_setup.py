"""torchft as a contestant, on loopback, with one process in each replica group."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any


@contextmanager
def lighthouse(join_timeout_ms: int, **options: Any) -> Iterator[str]:
    """Yields its address."""
    os.environ["RUST_LOG"] = "error"
    from torchft.coordination import LighthouseServer

    server = LighthouseServer("127.0.0.1:0", 2, join_timeout_ms, **options)
    try:
        yield f"http://127.0.0.1:{server.address().rpartition(':')[2]}"
    finally:
        server.shutdown()


@contextmanager
def manager(
    rank: int,
    lighthouse: str,
    state: Callable[[], Any],
    load: Callable[[Any], Any],
    timeout: float,
    **options: Any,
) -> Iterator[Any]:
    """A context, because its store must live as long as it does."""
    import torch.distributed as dist
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    group = torchft.ProcessGroupGloo(timedelta(seconds=timeout))
    yield torchft.Manager(
        pg=group,
        load_state_dict=load,
        state_dict=state,
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=f"worker_{rank}",
        hostname="127.0.0.1",
        checkpoint_transport=PGTransport(group, timedelta(seconds=timeout), "cpu"),
        **options,
    )
