"""Loads a GGUF file into llama.cpp with a context that fits, or says which flag to try."""

import math
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from warmstate.api.options import LLAMA_KV_TYPES, EngineOptions
from warmstate.backends.llama.context import Context, ContextSettings, ContextShape
from warmstate.backends.llama.installation import VERSION
from warmstate.backends.llama.layout import LayoutError
from warmstate.backends.llama.library import Library, LlamaError, OutOfMemoryError
from warmstate.backends.llama.memory import Memory
from warmstate.backends.llama.sizing import Demand, default_sequences, would_drafts_pay
from warmstate.backends.llama.weights import Offload, Weights
from warmstate.backends.matrix import BLOCK_SIZES, row_bytes
from warmstate.errors import ModelError
from warmstate.executor.fingerprints import READ_BYTES, digest, remembered_digest
from warmstate.executor.setup import CACHE_SHARE, DAMAGED_WEIGHTS, MIN_DEFAULT_TOKENS, ExecutorSetup
from warmstate.models.formats.gguf import read_gguf
from warmstate.models.formats.place import Place
from warmstate.models.formats.tensors import Tensors
from warmstate.system.progress import announce, byte_bar
from warmstate.system.sizes import available_memory, format_size, parse_size

GPU_MARGIN_BYTES = 1 << 30  # Each GPU keeps so much for a step's activations and for other programs.
TRIAL = ContextShape(sequences=1, tokens=64, rollback=1)  # So small a context shows what a larger one costs.
LAZY_TABLE = "per_layer_token_embd.weight"  # llama.cpp reads only the rows that it needs of this tensor.


class LlamaModel:
    def __init__(self, setup: ExecutorSetup) -> None:
        self._setup = setup
        self._options = options = setup.options
        self._types = options.cache_type_k or "f16", options.cache_type_v or "f16"
        self._settings = ContextSettings(
            setup.threads, options.step_tokens, *map(LLAMA_KV_TYPES.__getitem__, self._types)
        )
        self._metadata, self._places = read_gguf(setup.path)
        self._architecture = self._metadata.typed("general.architecture", str)
        with closing(Tensors(self._places)) as tensors:
            origin = tensors.origin(setup.name)
            self._load_weights()
            self._open_context()
            content = remembered_digest(
                "digests", origin, partial(_read_through, origin.paths, setup.progress)
            )
            origin.check_unchanged()
        devices = sorted({(gpu.name.rstrip("0123456789"), gpu.description) for gpu in self._gpus})
        self.fingerprint = digest(
            ["llama.cpp", VERSION, devices, self._types, content, self._uses_long_rope()]
        )

    def describe(self) -> str:
        shape, weights = self.context.shape, self.weights
        gpus = " and ".join(f"{gpu.name} ({gpu.description})" for gpu in self._gpus)
        place = f"{gpus} for {weights.gpu_layers} of {weights.layers} layers" if gpus else "the CPU"
        return f"{place}, with -np {shape.sequences} and room for {shape.tokens} tokens"

    def _load_weights(self) -> None:
        options, library = self._options, Library()
        offload = _offload(options)
        self._gpus = library.gpus(offload.devices) if options.n_gpu_layers != 0 else []
        own_memory = [gpu for gpu in self._gpus if not gpu.uses_main_memory]
        available = available_memory()
        free_before = sum(map(library.free_bytes, own_memory))
        size = _weight_bytes(self._places)
        lack = f"its weights take {format_size(size)}"
        if options.memory_check and size > available + free_before:
            raise self._too_large(lack, available + free_before)

        announce("reading weights")
        try:
            with byte_bar("reading weights", size, self._setup.progress) as bar:
                self.weights = Weights(
                    library,
                    self._setup.path,
                    offload,
                    on_progress=lambda share: bar.update(share * size - bar.n),
                )
        except OutOfMemoryError as error:
            raise self._too_large(lack, free_before or available) from error
        except LlamaError as error:
            raise ModelError(f"llama.cpp cannot load {self._setup.name}: {error}") from error
        is_causal = self._metadata.get(f"{self._architecture}.attention.causal", True)
        if not (is_causal and self.weights.is_autoregressive):
            raise ModelError(f"this {self._architecture!r} model does not write one token after another")
        in_main_memory = size - (free_before - sum(map(library.free_bytes, own_memory)))
        # Weights that do not fit are paged in from their file, which leaves a little for the cache.
        self._main_bytes = max(available - max(0, in_main_memory), available // 8)
        self.default_cache_bytes = int(CACHE_SHARE * self._main_bytes)

    def _open_context(self) -> None:
        announce("making the context")
        try:
            self.context = self._largest_context(self._measure())
            self.memory = self._checked_memory(self.context)
        except OutOfMemoryError as error:
            raise self._too_large("its weights leave no room for a context") from error
        except LlamaError as error:
            types = "-ctk {} -ctv {}".format(*self._types)
            raise ModelError(f"llama.cpp cannot run {self._setup.name} with {types}: {error}") from error

    def _measure(self) -> Demand:
        options = self._options
        with closing(Context(self.weights, TRIAL, self._settings)) as trial:
            sizes = self._checked_memory(trial).sizes
            wants_rollback = options.drafts and trial.can_roll_back and would_drafts_pay(trial)
        longest = min(options.max_model_len or sys.maxsize, self.weights.context_length)
        # The cache holds every running token too, so a context beyond its budget would stay empty.
        budget = parse_size(options.cache_memory or self.default_cache_bytes)
        longest = min(longest, max(MIN_DEFAULT_TOKENS, budget // max(1, sizes.row_bytes)))
        least = longest if options.max_model_len else min(longest, MIN_DEFAULT_TOKENS)
        sequences = options.max_running or default_sequences(sizes, options.running_limit)
        return Demand(sizes, least, longest, sequences, wants_rollback)

    def _largest_context(self, demand: Demand) -> Context:
        free, room = self._main_bytes, int(CACHE_SHARE * self._main_bytes)
        if self._gpus:
            # A layer's KV lies where the layer does.
            scale = self.weights.layers / self.weights.gpu_layers
            free = int(scale * sum(map(self.weights.library.free_bytes, self._gpus)))
            on_gpus = free - int(scale * len(self._gpus) * GPU_MARGIN_BYTES)
            is_all_apart = scale == 1 and not any(gpu.uses_main_memory for gpu in self._gpus)
            room = on_gpus if is_all_apart else min(room, on_gpus)
        needed = demand.bytes_of(demand.shape_within(0))
        lack = f"a context of {demand.least_tokens} tokens takes {format_size(needed)}"
        if self._options.memory_check and needed > free:
            raise self._too_large(lack, free, is_context=True)
        # A driver may give less than it calls free, so ever smaller contexts are tried.
        for shape in dict.fromkeys(demand.shape_within(each) for each in (room, room // 2, room // 4, 0)):
            with suppress(OutOfMemoryError):
                return Context(self.weights, shape, self._settings)
        raise self._too_large(lack, is_context=True)

    def _checked_memory(self, context: Context) -> Memory:
        try:
            memory = Memory(context, self.weights.window_tokens)
            logits = memory.prove_round_trip()
        except LayoutError as error:
            raise ModelError(
                f"the architecture {self._architecture!r} cannot be cached, since llama.cpp's memory for it "
                f"cannot be cut into rows and a state: {error}"
            ) from error
        if np.isnan(logits).any():
            raise ModelError(DAMAGED_WEIGHTS.format(name=self._setup.name))
        return memory

    def _too_large(self, lack: str, free_bytes: int | None = None, is_context: bool = False) -> ModelError:
        advice = ["a lower -c", "-ctk q8_0 -ctv q8_0"] if is_context else []
        if self._gpus and self._metadata.get(f"{self._architecture}.expert_count"):
            advice.append("--n-cpu-moe N, which keeps the experts of N layers in main memory")
        if self._gpus:
            advice.append("-ngl N, which puts only N layers on the GPU")
        free = "" if free_bytes is None else f", and {format_size(free_bytes)} is free"
        return ModelError(
            f"{self._setup.name} does not fit in memory: {lack}{free}. "
            f"Try {'; or '.join([*advice, 'a smaller quantisation'])}"
            + (". --no-memory-check tries all the same" if free and self._options.memory_check else "")
        )

    def _uses_long_rope(self) -> bool:
        """Phi's keys are rotated in one of two ways, and the size of the context decides which."""
        original = self._metadata.get(f"{self._architecture}.rope.scaling.original_context_length", 0)
        return "rope_factors_long.weight" in self._places and self.context.cells > original


def _offload(options: EngineOptions) -> Offload:
    devices = None
    if options.device:
        names = map(str.strip, options.device.split(","))
        devices = [name for name in names if name not in ("none", "cpu")]
    return Offload(options.n_gpu_layers, options.n_cpu_moe, options.tensor_split, devices)


def _weight_bytes(places: Mapping[str, Place]) -> int:
    """Leaves out the tensors whose size is not known, since their type is newer than our reader."""
    held = [place for name, place in places.items() if name != LAZY_TABLE and place.dtype in BLOCK_SIZES]
    return sum(row_bytes(place.dtype, math.prod(place.shape)) for place in held)


def _read_through(paths: Sequence[str], progress: bool) -> str:
    content = xxhash.xxh3_128()
    files = list(map(Path, paths))
    with byte_bar("reading the model's files", sum(file.stat().st_size for file in files), progress) as bar:
        for file in files:
            with file.open("rb") as stream:
                while data := stream.read(READ_BYTES):
                    content.update(data)
                    bar.update(len(data))
    return content.hexdigest()
