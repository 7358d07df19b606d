"""Serve a model over HTTP, for OpenAI and Anthropic clients."""

import argparse
import contextlib
import gc
import logging
from dataclasses import replace
from functools import partial
from importlib import import_module
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING

from warmstate.api.options import EngineOptions
from warmstate.cli import flags
from warmstate.errors import WarmstateError
from warmstate.system.progress import Stage, announce

if TYPE_CHECKING:
    from warmstate.core.service import Service
    from warmstate.frontend.tokenizer_bundle import TokenizerBundle
    from warmstate.models.model import ModelMetadata

log = logging.getLogger("warmstate")


def configure(parser: argparse.ArgumentParser) -> None:
    add = common = flags.Group(parser, "common options")
    add("--host ADDRESS", "where to listen; 0.0.0.0 lets other machines in", default="127.0.0.1")
    add("--port PORT", "the port to listen on; 0 takes a free one", type=int, default=8000)
    add("--api-key KEY", "require this key; repeat the flag for several (default: none)", action="append")

    add = flags.Group(parser, "server", "Flags that take several values separate them with commas.")
    flags.add_model(parser, add)
    add("-a --alias NAMES", "the model's names in the API (default: MODEL)", action="append")
    add(
        "--cors-origins URLS",
        "web pages that may use the server, or * for all (default: none)",
        action="append",
    )
    add(
        "--allowed-hosts NAMES",
        "public host names, such as a proxy's, that work with no API key, or * for all (default: none)",
        action="append",
    )
    add("--record FILE", "append a trace for `warmstate replay`, with hashes and no text", type=Path)

    flags.add_engine_flags(parser, common)
    note = "A request's own fields override these. Sampling defaults to the model's."
    add = flags.Group(parser, "defaults for requests", note)
    flags.add_template_flags(add)
    flags.add_sampling_flags(add)

    add = flags.Group(parser, "several replicas")
    add("--replicas N", "run N copies of the model on Ray Serve, which needs the extra `ray` (default: off)")
    add("--ray-address ADDRESS", "the Ray cluster for --replicas (default: start one on this machine)")


def run(arguments: argparse.Namespace) -> None:
    from warmstate.server.http.connections import listen
    from warmstate.server.http.origins import ANY_HOST, host_name, read_host, read_origin
    from warmstate.server.run import HttpServer

    name = flags.model_name(arguments)
    options = replace(flags.engine_options(arguments), progress=log.isEnabledFor(logging.INFO))
    defaults = flags.request_defaults(arguments)
    origins = [read_origin(origin) for origin in flags.comma_list(arguments.cors_origins)]
    hosts = [read_host(host) for host in flags.comma_list(arguments.allowed_hosts)]
    keys = arguments.api_key or []
    if not all(keys):
        raise WarmstateError("--api-key must not be empty")
    if arguments.ray_address and not arguments.replicas:
        raise WarmstateError("--ray-address needs --replicas")
    if not 0 <= arguments.port < 65536:
        raise WarmstateError(f"the port must be from 0 to 65535, not {arguments.port}")
    with (
        listen(arguments.host, arguments.port) as listener,
        Stage("finding the model") as stage,
        HttpServer(listener, stage, origins) as http,
    ):
        from warmstate.frontend.frontend import Frontend, read_template
        from warmstate.server.observe.recorder import Recorder

        host, port = listener.getsockname()[:2]
        if not ip_address(host).is_loopback:
            hosts = hosts or [ANY_HOST]  # Other machines may know this one by any name.
            if not keys:
                log.warning(
                    "with --host %s and no --api-key, anyone who can reach this port can use it", host
                )
        # The names that the other flags give are trusted too.
        hosts += filter(None, map(host_name, [arguments.host, *origins]))
        read_template(options)
        recorder = Recorder(arguments.record.expanduser()) if arguments.record else None
        model, service, bundle = _start_engine(name, arguments, options)
        with contextlib.closing(service):
            from warmstate.server.app import ServerOptions, make_app

            frontend = Frontend(service, bundle, options, defaults)
            log.info("sampling defaults: %s", model.describe_sampling())
            if defaults.sampling:
                overrides = ", ".join(f"{field} {value}" for field, value in defaults.sampling.items())
                log.info("flags override these defaults with %s", overrides)
            if "*" in origins and not keys:
                log.warning("with --cors-origins * and no --api-key, any web page can use this server")
            names = list(dict.fromkeys(flags.comma_list(arguments.alias))) or [name]
            server = ServerOptions(names, keys, origins, hosts, options.images == "placeholder", recorder)
            http.take_requests(make_app(frontend, server), service)
            gc.freeze()  # Parsing a long chat would otherwise make the collector scan every import.
            log.info("serving %s at http://%s:%d", names[0], f"[{host}]" if ":" in host else host, port)
            http.wait()


def _start_engine(
    name: str, arguments: argparse.Namespace, options: EngineOptions
) -> tuple["ModelMetadata", "Service", "TokenizerBundle"]:
    from warmstate.core.backend_choice import find_model
    from warmstate.core.client import CoreClient
    from warmstate.frontend.tokenizer_bundle import TokenizerBundle

    # A remote Ray's machines check their own memory.
    model = find_model(name, replace(options, memory_check=False) if arguments.ray_address else options)
    if arguments.replicas:
        bundle = TokenizerBundle(model)
        announce("starting the replicas")
        return model, _start_cluster(model.name, arguments, options), bundle
    # The web framework is slow to import, and the first line of progress should not wait for it.
    import_app = partial(import_module, "warmstate.server.app")
    client = CoreClient(model, options, isolated=True, meanwhile=import_app)
    return model, client, client.bundle


def _start_cluster(model: str, arguments: argparse.Namespace, options: EngineOptions) -> "Service":
    from warmstate.cluster.local_ray import prepare_environment

    if options.mmproj and not arguments.ray_address:  # A replica has another working folder.
        options = replace(options, mmproj=Path(options.mmproj).expanduser().absolute())
    prepare_environment(arguments.ray_address)
    try:
        from warmstate.cluster.service import Cluster
    except ImportError as error:
        raise WarmstateError(f"--replicas needs the extra `ray` ({error})") from error
    return Cluster(model, options, arguments.replicas, arguments.ray_address)
