"""These functions keep a local Ray on loopback, and keep any Ray from importing from the current folder.

Ray has no settings for three of these steps, so they use its private names.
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
    """Call this before Ray is imported. `address` is a cluster's, or None for a Ray that we start."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Otherwise replies over 100 kB go through Ray's object store, where a race in Ray can abort this process.
    os.environ["RAY_SERVE_USE_GRPC_BY_DEFAULT"] = "1"
    if not address or is_loopback(address.rpartition(":")[0]):
        # Despite its name, this is how Ray is told to stay on loopback on any system. Otherwise Ray
        # replaces a loopback address with this machine's outer one, where nobody may be listening.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


def job_config() -> "JobConfig":
    """Ray puts the current folder on its workers' import path, except for a client's job."""
    from ray.job_config import JobConfig

    return JobConfig(_client_job=True)


@contextlib.contextmanager
def without_dashboard_process() -> Iterator[None]:
    """Keeps a head node that starts in this block from running the dashboard's process.

    Ray starts that process even with the dashboard and usage statistics off, and it then asks the cloud
    providers' metadata addresses where it is running. Serve does not need it.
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
    """Call this in a replica's constructor, after which Serve would open a gRPC port on every interface."""
    from ray.serve._private import replica
    from ray.util import get_node_ip_address

    if not is_loopback(get_node_ip_address()):  # Other machines call this node.
        return
    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, at: add_port(server, at.replace("[::]", "127.0.0.1"))
