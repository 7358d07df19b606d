"""Serve models over HTTP, for clients of OpenAI, Anthropic, Ollama and llama-server."""

import argparse
import contextlib
import gc
import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import TYPE_CHECKING

from warmstate.api.options import EngineOptions
from warmstate.cli import flags
from warmstate.errors import WarmstateError
from warmstate.server.models.settings import ANY_NAME, ModelSettings, bare_name
from warmstate.system.progress import Stage, announce

if TYPE_CHECKING:
    from warmstate.core.service import Service
    from warmstate.models.model import ModelMetadata
    from warmstate.server.run import HttpServer

log = logging.getLogger("warmstate")


def configure(parser: argparse.ArgumentParser, port: int = 8000) -> None:
    add = common = flags.Group(parser, "common options")
    add("--host ADDRESS", "where to listen; 0.0.0.0 lets other machines in", default="127.0.0.1")
    add("--port PORT", "the port to listen on; 0 takes a free one", type=int, default=port)
    add("--api-key KEY", "require this key; repeat the flag for several (default: none)", action="append")

    add = flags.Group(parser, "server", "Flags that take several values separate them with commas.")
    flags.add_model(parser, add)
    parser.set_defaults(rest=[])  # These are further models.
    add(
        "-a --alias NAMES",
        "the model's names in the API; * takes any other (default: MODEL)",
        action="append",
    )
    add("--max-loaded N", "the most models to keep loaded at once (default: as many as fit in memory)")
    add(
        "--idle-unload SECONDS",
        "unload a model after so long without a request (default: never)",
        type=_seconds,
    )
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
    add(
        "--explain-text",
        "show callers the words at which their prompts diverged, in the page, /v1/cache and `warmstate why`",
        action="store_true",
    )

    flags.add_engine_flags(parser, common)
    note = "A request's own fields override these. Sampling defaults to the model's."
    add = flags.Group(parser, "defaults for requests", note)
    flags.add_template_flags(add)
    flags.add_sampling_flags(add)

    add = flags.Group(parser, "several replicas")
    add("--replicas N", "run N copies of the model on Ray Serve, which needs the extra `ray` (default: off)")
    add("--ray-address ADDRESS", "the Ray cluster for --replicas (default: start one on this machine)")


def run(arguments: argparse.Namespace) -> None:
    named = [name for name in (arguments.model, *arguments.rest) if name]
    models = model_settings(arguments, named, progress=log.isEnabledFor(logging.INFO))
    with serving(arguments, models) as (http, url):
        log.info("serving %s at %s", ", ".join(model.names[0] for model in models), url)
        http.wait()


def model_settings(arguments: argparse.Namespace, named: list[str], progress: bool) -> list[ModelSettings]:
    """Returns the models that are named, each by its source or its table, or else all that the flags give."""
    plain, tables = argparse.Namespace(**vars(arguments) | {"model": None}), arguments.tables
    has_flag = arguments.model_flag or arguments.hf_repo
    if not named:
        named = [flags.model_name(plain), *tables] if has_flag or not tables else list(tables)
    without_table = sum(name not in tables for name in named)
    if arguments.alias and (without_table > 1 or not (without_table or has_flag)):
        raise WarmstateError("--alias names one model: of several, each needs its alias in its own table")
    models = []
    for name in named:
        own = tables.get(name, plain)
        try:
            options, defaults = flags.engine_options(own), flags.request_defaults(own)
        except WarmstateError as error:
            raise WarmstateError(f"in [models.{name}], {error}" if name in tables else str(error)) from error
        own_flags = own.own_flags if name in tables else set()
        aliases = flags.comma_list(own.alias) if name not in tables or "alias" in own_flags else []
        names = [each for each in dict.fromkeys([name] * (name in tables) + aliases) if each != ANY_NAME]
        settings = ModelSettings(
            source=flags.model_name(own) if name in tables else name,
            names=names or [name],
            options=replace(options, progress=progress),
            defaults=defaults,
            takes_any_name=ANY_NAME in aliases,
            idle_seconds=math.inf if own.idle_unload is None else own.idle_unload,
            own_options=own_flags,
        )
        models.append(settings)
    _check_names(models)
    return models


@contextlib.contextmanager
def serving(arguments: argparse.Namespace, models: list[ModelSettings]) -> Iterator[tuple["HttpServer", str]]:
    """Yields the server and its address, once it takes requests."""
    from warmstate.server.http.connections import listen
    from warmstate.server.http.origins import ANY_HOST, host_name, read_host, read_origin
    from warmstate.server.run import HttpServer

    origins = [read_origin(origin) for origin in flags.comma_list(arguments.cors_origins)]
    hosts = [read_host(host) for host in flags.comma_list(arguments.allowed_hosts)]
    keys = arguments.api_key or []
    _check_server_flags(arguments, models)
    with (
        listen(arguments.host, arguments.port) as listener,
        Stage("finding the model") as stage,
        HttpServer(listener, stage, origins) as http,
    ):
        from warmstate.frontend.frontend import read_template
        from warmstate.server.models.pool import ModelPool
        from warmstate.server.models.served import ServedModel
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
        for model in models:
            read_template(model.options)
        recorder = Recorder(arguments.record.expanduser()) if arguments.record else None
        start_replicas = None
        if arguments.replicas:
            start_replicas = partial(_start_cluster, arguments, models[0].options)
        if arguments.ray_address:  # A remote Ray's machines check their own memory.
            models = [replace(models[0], options=replace(models[0].options, memory_check=False))]
        pool = ModelPool([ServedModel(model, start_replicas) for model in models], arguments.max_loaded)
        with contextlib.closing(pool):
            pool.start()
            from warmstate.server.app import ServerOptions, make_app

            if "*" in origins and not keys:
                log.warning("with --cors-origins * and no --api-key, any web page can use this server")
            options = ServerOptions(keys, origins, hosts, recorder, arguments.explain_text)
            http.take_requests(make_app(pool, options), pool)
            gc.freeze()  # Parsing a long chat would otherwise make the collector scan every import.
            yield http, f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _seconds(text: str) -> float:
    from warmstate.protocols.ollama import read_duration

    try:
        return read_duration(text)
    except WarmstateError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither seconds nor a duration such as 10m") from None


def _check_names(models: list[ModelSettings]) -> None:
    seen: set[str] = set()
    for model in models:
        names = {*map(bare_name, model.names), *[ANY_NAME] * model.takes_any_name}
        if repeated := seen & names:
            raise WarmstateError(f"two models have the name {min(repeated)}")
        seen |= names


def _check_server_flags(arguments: argparse.Namespace, models: list[ModelSettings]) -> None:
    if not all(arguments.api_key or []):
        raise WarmstateError("--api-key must not be empty")
    if arguments.ray_address and not arguments.replicas:
        raise WarmstateError("--ray-address needs --replicas")
    if arguments.replicas and (len(models) > 1 or models[0].idle_seconds < math.inf):
        raise WarmstateError(
            "--replicas serves one model, and keeps it loaded: name only one, with no --idle-unload"
        )
    if not 0 <= arguments.port < 65536:
        raise WarmstateError(f"the port must be from 0 to 65535, not {arguments.port}")


def _start_cluster(
    arguments: argparse.Namespace, options: EngineOptions, model: "ModelMetadata"
) -> "Service":
    from warmstate.cluster.local_ray import prepare_environment

    announce("starting the replicas")
    if options.mmproj and not arguments.ray_address:  # A replica has another working folder.
        options = replace(options, mmproj=Path(options.mmproj).expanduser().absolute())
    prepare_environment(arguments.ray_address)
    try:
        from warmstate.cluster.service import Cluster
    except ImportError as error:
        raise WarmstateError(f"--replicas needs the extra `ray` ({error})") from error
    return Cluster(model.name, options, arguments.replicas, arguments.ray_address)
