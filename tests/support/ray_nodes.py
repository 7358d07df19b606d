"""This Ray cluster has two nodes on loopback, and is confined like the Ray that `serve` starts."""

import ipaddress
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.servers import Server


def command_of(process):
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:  # The process has just ended.
        return ""


def workers_of(processes):
    return [process for process in processes if "warmstate.core.worker" in command_of(process)]


def assert_on_loopback(processes):
    for process in processes:
        assert "dashboard.py" not in command_of(process)
        for connection in process.net_connections("tcp"):
            address = ipaddress.ip_address(connection.laddr.ip)
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, process.cmdline()


class TwoNodes:
    """The head has one CPU. The other node has two, and two GPUs, which to Ray are only a number."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()  # The path of pytest's is too long for a socket.
        self.env = os.environ | {
            "RAY_TMPDIR": self._folder.name,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
        }
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=self.env,
            cwd=Path(__file__).parents[2],
        )
        self.address = self._process.stdout.readline().strip()
        assert self.address.startswith("127.0.0.1:"), "the nodes did not start"

    @property
    def processes(self):
        return psutil.Process(self._process.pid).children(recursive=True)

    def workers(self):
        """Returns warmstate's worker processes on each node."""
        raylets = [process for process in self.processes if "--raylet_socket_name" in command_of(process)]
        return [workers_of(raylet.children(recursive=True)) for raylet in raylets]

    @property
    def flags(self):
        return ["--replicas", "2", "--threads", "1", "--ray-address", self.address]

    def serve(self, model, *flags):
        return Server(model, *self.flags, *flags, env=self.env)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.communicate(timeout=60)
        self._folder.cleanup()


def run_nodes():
    """Runs the nodes until standard input ends. `ray start` would always run the dashboard's process."""
    from warmstate.cluster.local_ray import prepare_environment, without_dashboard_process

    prepare_environment(None)
    from ray.cluster_utils import Cluster

    with without_dashboard_process():
        cluster = Cluster()  # The cluster stops its nodes when this process exits.
        cluster.add_node(num_cpus=1, num_gpus=0, include_dashboard=False)
        cluster.add_node(num_cpus=2, num_gpus=2)
    print(cluster.address, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    run_nodes()
