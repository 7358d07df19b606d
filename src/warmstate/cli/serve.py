"""Serve a model over HTTP."""

import argparse
import contextlib
import logging
import os
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from warmstate.cli.flags import add_engine_flags, engine_options, positive
from warmstate.engine.options import EngineOptions
from warmstate.errors import WarmstateError

if TYPE_CHECKING:
    from warmstate.engine.jobs import Service

log = logging.getLogger("warmstate")


def configure(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=int, default=8000, help="default: %(default)s; 0 takes a free one")
    add(
        "--api-key",
        action="append",
        metavar="KEY",
        help="repeatable; or WARMSTATE_API_KEY, separated by commas",
    )
    add("--record", type=Path, metavar="FILE", help="append a trace for `warmstate replay`: hashes, no text")
    add("--replicas", type=positive, metavar="N", help="run on Ray Serve (needs the extra `ray`)")
    add("--ray-address", metavar="ADDRESS", help="default: start a local Ray")


def run(arguments: argparse.Namespace) -> None:
    from warmstate.engine.assets import Assets, find_model
    from warmstate.engine.frontend import Frontend, read_template
    from warmstate.engine.supervisor import Supervisor
    from warmstate.replay.recorder import Recorder
    from warmstate.server.listener import bind

    options = engine_options(arguments)
    keys = arguments.api_key or [
        key.strip() for key in os.environ.get("WARMSTATE_API_KEY", "").split(",") if key.strip()
    ]
    if not all(keys):
        raise WarmstateError("--api-key must not be empty")
    if arguments.ray_address and not arguments.replicas:
        raise WarmstateError("--ray-address needs --replicas")
    if not 0 <= arguments.port < 65536:
        raise WarmstateError(f"the port must be from 0 to 65535, not {arguments.port}")
    read_template(options)
    with bind(arguments.host, arguments.port) as listener:
        recorder = Recorder(arguments.record) if arguments.record else None
        # A remote Ray's machines check their own memory.
        here = replace(options, memory_check=False) if arguments.ray_address else options
        model = find_model(arguments.model, here)
        service: Service
        if arguments.replicas:
            assets, service = Assets(model), _start_cluster(model.name, arguments, options)
        else:
            # The web framework is slow to import, and the first line of progress should not wait for it.
            import_server = partial(import_module, "warmstate.server.run")
            service = supervisor = Supervisor(model, options, isolated=True, meanwhile=import_server)
            assets = supervisor.assets
        with contextlib.closing(service):
            from warmstate.server.app import ServerOptions
            from warmstate.server.run import serve

            log.info("sampling defaults: %s", model.describe_sampling())
            server = ServerOptions(arguments.model, keys, options.images == "placeholder", recorder)
            serve(listener, Frontend(service, assets, options), server)


def _start_cluster(model: str, arguments: argparse.Namespace, options: EngineOptions) -> "Service":
    from warmstate.cluster.local_ray import prepare_environment

    if options.mmproj and not arguments.ray_address:  # a replica has another working folder
        options = replace(options, mmproj=Path(options.mmproj).expanduser().absolute())
    prepare_environment(local=not arguments.ray_address)
    try:
        from warmstate.cluster.service import Cluster
    except ImportError as error:
        raise WarmstateError(f"--replicas needs the extra `ray` ({error})") from error
    return Cluster(model, options, arguments.replicas, arguments.ray_address)
