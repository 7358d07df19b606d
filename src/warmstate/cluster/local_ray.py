"""Keeps a Ray that is on loopback there, and any Ray out of the current folder.

Ray has no settings for three of these steps, so they reach into it. docs/scaling.md says why.
"""

import contextlib
import ipaddress
import logging
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ray.job_config import JobConfig

OBJECT_STORE_BYTES = 256 << 20


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def prepare_environment(address: str | None) -> None:
    """Before Ray is imported. `address` is a cluster's, or None for a Ray that we start."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Otherwise replies over 100 kB go through Ray's object store, where a race in Ray can abort this process.
    os.environ["RAY_SERVE_USE_GRPC_BY_DEFAULT"] = "1"
    if not address or is_loopback(address.rpartition(":")[0]):
        # Despite its name, this is how Ray is told to stay on loopback on any system. Without it, Ray
        # replaces a loopback address with this machine's outer one, where nobody may be listening.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


def job_config() -> "JobConfig":
    """Ray puts the current folder on its workers' import path, except for a client's job."""
    from ray.job_config import JobConfig

    return JobConfig(_client_job=True)


@contextlib.contextmanager
def without_dashboard_process() -> Iterator[None]:
    """Around the start of a head node.

    With the dashboard and usage statistics both off, Ray still starts the dashboard's process, whose one
    module asks the cloud providers' metadata addresses where it is running. Serve does not need it.
    """
    from ray._private.node import Node

    start_api_server = Node.start_api_server
    Node.start_api_server = lambda *arguments, **options: None
    try:
        yield
    finally:
        Node.start_api_server = start_api_server


def start_local_ray(gpus: int) -> None:
    import ray

    with without_dashboard_process():
        ray.init(
            "local",
            num_gpus=gpus,
            job_config=job_config(),
            include_dashboard=False,
            logging_level=logging.ERROR,
            object_store_memory=OBJECT_STORE_BYTES,
        )


def confine_replica() -> None:
    """In a replica's constructor. Serve is about to open a gRPC port on every interface."""
    from ray.serve._private import replica
    from ray.util import get_node_ip_address

    if not is_loopback(get_node_ip_address()):  # other machines call this node
        return
    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(
        server, address.replace("[::]", "127.0.0.1")
    )
