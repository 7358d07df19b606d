"""Keeps a Ray that we started on loopback, and any Ray out of the current folder.

Ray has no settings for three of these steps, so they reach into it.
"""

import logging
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ray.job_config import JobConfig

OBJECT_STORE_BYTES = 256 << 20


def prepare_environment(local: bool) -> None:
    """Before Ray is imported."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Otherwise replies over 100 kB go through Ray's object store, where a race in Ray can abort this process.
    os.environ["RAY_SERVE_USE_GRPC_BY_DEFAULT"] = "1"
    if local:
        # Despite its name, this is how Ray is told to stay on loopback on any system.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


def job_config() -> "JobConfig":
    """Ray puts the current folder on its workers' import path, except for a client's job."""
    from ray.job_config import JobConfig

    return JobConfig(_client_job=True)


def start_local_ray() -> None:
    import ray
    from ray._private.node import Node

    # With the dashboard and usage statistics both off, Ray still starts the dashboard's process, whose one
    # module asks the cloud providers' metadata addresses where it is running. Serve does not need it.
    start_api_server, Node.start_api_server = Node.start_api_server, lambda *arguments, **options: None
    try:
        ray.init(
            "local",
            job_config=job_config(),
            include_dashboard=False,
            logging_level=logging.ERROR,
            object_store_memory=OBJECT_STORE_BYTES,
        )
    finally:
        Node.start_api_server = start_api_server


def confine_replica() -> None:
    """In a replica's constructor. Serve is about to open a gRPC port on every interface."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, address: add_port(
        server, address.replace("[::]", "127.0.0.1")
    )
