"""Connects this process to a cluster that is running, or says soon why it cannot."""

import json
import logging
import os
import re
import socket
from contextlib import suppress
from typing import Any

import psutil
import ray

from paceline.errors import UsageError
from paceline.launcher.ray.messages import Demand
from paceline.net.addresses import parse_endpoint
from paceline.net.handshake import FIRST_CONTACT

_ADVICE = "Give --ray the address that `ray start --head` has printed."


def connect(demand: Demand) -> str:
    """Returns this node's address."""
    address, heads = demand.address, _heads_of_local_nodes()
    if address == "auto" and len(heads) > 1:
        raise UsageError(f"this machine is in the Ray clusters {', '.join(heads)}. Name one.")
    if address == "auto" and heads:  # Ray's own choice may be a cluster that is long gone
        address = heads[0]
    if address != "auto":
        _request_to_join(address)
    if not heads:  # for which Ray would wait a minute
        raise UsageError(
            "no Ray node runs on this machine. Run the command on one of the cluster's nodes, or "
            "make this one a node that takes no work: ray start --address=HOST:PORT --num-cpus=0"
        )
    try:
        ray.init(
            address,
            runtime_env=_runtime_env(demand),
            log_to_driver=False,
            logging_level=logging.ERROR,
        )
    except ray.exceptions.RuntimeEnvSetupError as error:
        raise UsageError(
            f"the working directory cannot be shipped: {last_line(error)} List what the nodes do "
            "not need in a file .rayignore."
        ) from None
    except Exception as error:
        raise UsageError(f"cannot connect to Ray at {address}: {last_line(error)}") from None
    return str(ray.util.get_node_ip_address())


def last_line(error: BaseException) -> str:
    """Ray's errors often hold a traceback."""
    lines = str(error).strip().splitlines()
    return lines[-1].strip()[:1000] if lines else type(error).__name__


def _request_to_join(address: str) -> None:
    """Ray's head speaks HTTP/2, whose servers answer the preface with a frame of settings."""
    preface, settings = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
    try:
        sock = socket.create_connection(parse_endpoint(address), FIRST_CONTACT)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"nothing answers at {address}: {reason}. {_ADVICE}") from None
    with sock, suppress(OSError), sock.makefile("rb") as stream:
        if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
            return
        sock.sendall(preface + settings)
        if stream.read(len(settings))[3:4] == settings[3:4]:
            return
    raise UsageError(f"what listens at {address} is not the head of a Ray cluster. {_ADVICE}")


def _heads_of_local_nodes() -> list[str]:
    heads = set()
    for process in psutil.process_iter(["name", "cmdline"]):
        if process.info["name"] == "raylet":
            heads.update(
                re.findall(r"--gcs-address=(\S+)", " ".join(process.info["cmdline"] or ()))
            )
    return sorted(heads)


def _runtime_env(demand: Demand) -> dict[str, Any]:
    submitted = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    if (submitted.get("runtime_env") or {}).get("working_dir"):  # `ray job submit` has shipped it
        return {}
    return {"working_dir": os.getcwd(), "excludes": list(demand.excludes)}
