"""torchft as a contestant, by default on loopback, with one process in each replica group."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any


@contextmanager
def lighthouse(
    join_timeout_ms: int, host: str = "127.0.0.1", port: int = 0, least: int = 2, **options: Any
) -> Iterator[str]:
    """Yields its address."""
    os.environ["RUST_LOG"] = "error"
    from torchft.coordination import LighthouseServer

    server = LighthouseServer(f"{host}:{port}", least, join_timeout_ms, **options)
    try:
        yield f"http://{host}:{server.address().rpartition(':')[2]}"
    finally:
        server.shutdown()


@contextmanager
def manager(
    rank: int,
    lighthouse: str,
    state: Callable[[], Any],
    load: Callable[[Any], Any],
    timeout: float,
    host: str = "127.0.0.1",
    **options: Any,
) -> Iterator[Any]:
    """A context, because its store must live as long as it does."""
    import torch.distributed as dist
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
    group = torchft.ProcessGroupGloo(timedelta(seconds=timeout))
    yield torchft.Manager(
        pg=group,
        load_state_dict=load,
        state_dict=state,
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=f"worker_{rank}",
        hostname=host,
        checkpoint_transport=PGTransport(group, timedelta(seconds=timeout), "cpu"),
        **options,
    )
