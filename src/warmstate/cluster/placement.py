"""A placement is what each replica reserves from Ray, with the engine options that follow from that."""

import math
from dataclasses import dataclass, replace
from importlib.util import find_spec

from warmstate.api.options import EngineOptions
from warmstate.errors import ModelError
from warmstate.system.sizes import available_cores, available_memory

MEMORY_SHARE = 1 / 4  # The caches of all local replicas get this share of the machine's memory.


@dataclass(frozen=True)
class Placement:
    options: EngineOptions
    cpus: int
    gpus: float


def local_gpus(options: EngineOptions) -> int:
    """Counts the GPUs that the backend can use. Ray would also count others, such as a Mac's."""
    if not _may_use_gpu(options) or not find_spec("torch"):
        return 0
    import torch

    return torch.cuda.device_count()


def place_locally(options: EngineOptions, replicas: int, gpus: int) -> Placement:
    """Divides this machine's cores, memory and GPUs among the replicas."""
    options = replace(options, threads=options.threads or max(1, available_cores() // replicas))
    if not _takes_gpu(options, gpus):
        if options.cache_memory is None:
            options = replace(options, cache_memory=int(MEMORY_SHARE * available_memory() / replicas))
        return Placement(_without_gpu(options), cpus=0, gpus=0)
    if not gpus:  # Ray would wait for one for ever.
        raise ModelError(f"cannot use the device {options.device!r}: torch finds no GPU")
    sharing = math.ceil(replicas / gpus)
    if sharing > 1 and options.cache_memory is None:  # Each would count the same free memory as its own.
        raise ModelError(f"{sharing} replicas would share a GPU: set --cache-memory, or --replicas {gpus}")
    return Placement(options, cpus=0, gpus=1 / sharing)


def place_on_cluster(options: EngineOptions, gpus: float) -> Placement:
    """`gpus` are the cluster's. This machine may have none, and a cluster that scales may get more."""
    if _takes_gpu(options, gpus):
        return Placement(options, cpus=options.threads or 1, gpus=1)
    return Placement(_without_gpu(options), cpus=options.threads or 1, gpus=0)


def _may_use_gpu(options: EngineOptions) -> bool:
    return options.uses_torch and (options.device or "cuda").partition(":")[0] == "cuda"


def _takes_gpu(options: EngineOptions, gpus: float) -> bool:
    if not _may_use_gpu(options):
        return False
    if options.device not in (None, "cuda", "cuda:0"):
        raise ModelError(
            f"a replica sees only the GPU that Ray gives it, so it cannot use {options.device!r}: "
            "write --device cuda, and choose GPUs with CUDA_VISIBLE_DEVICES where Ray starts"
        )
    return options.device is not None or gpus > 0


def _without_gpu(options: EngineOptions) -> EngineOptions:
    """Ray hides no GPU from a replica that asked for none, so the backend must not go looking."""
    return replace(options, device="cpu") if _may_use_gpu(options) else options
