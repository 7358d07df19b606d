"""Loads a GGUF file into llama.cpp, with each layer on the device that the user asked for."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import llama_cpp

from warmstate.backends.llama.library import Library
from warmstate.errors import ModelError

EXPERT_TENSORS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"
MAX_LAYERS = 1024  # No model has so many, so a larger number in a flag means all.


class Offload(NamedTuple):
    """These fields mean what llama-server's flags of the same names do."""

    n_gpu_layers: int | None = None  # None, or a negative number, stands for all.
    n_cpu_moe: int | None = None
    tensor_split: Sequence[float] | None = None
    devices: Sequence[str] | None = None


class _Override(ctypes.Structure):
    """This is `llama_model_tensor_buft_override`, which says where the tensors that match lie."""

    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


class Weights:
    def __init__(
        self,
        library: Library,
        path: Path,
        offload: Offload,
        headers_only: bool = False,
        on_progress: Callable[[float], object] = lambda share: None,
    ) -> None:
        self.library = library
        self.gpus = library.gpus(offload.devices)
        asked = offload.n_gpu_layers
        layers = MAX_LAYERS if asked is None or asked < 0 else min(asked, MAX_LAYERS)
        options = llama_cpp.llama_model_default_params()
        options.n_gpu_layers = layers
        if headers_only:
            options.no_alloc = True
            options.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE

        # llama.cpp reads these arrays while it loads. A null entry ends the first two.
        devices = (ctypes.c_void_p * (len(self.gpus) + 1))(*(gpu.handle for gpu in self.gpus))
        overrides = (_Override * 2)()
        shares = (ctypes.c_float * llama_cpp.llama_max_devices())()
        if offload.devices is not None:
            options.devices = ctypes.addressof(devices)
        if offload.n_cpu_moe and self.gpus:
            numbers = "|".join(map(str, range(min(offload.n_cpu_moe, MAX_LAYERS))))
            overrides[0] = _Override(rf"blk\.({numbers}){EXPERT_TENSORS}".encode(), library.cpu_buffer_type())
            options.tensor_buft_overrides = ctypes.addressof(overrides)
        if offload.tensor_split:
            if len(offload.tensor_split) > max(1, len(self.gpus)):
                raise ModelError(
                    f"--tensor-split has {len(offload.tensor_split)} shares, "
                    f"but llama.cpp finds {len(self.gpus)} GPUs"
                )
            shares[: len(offload.tensor_split)] = list(offload.tensor_split)
            options.tensor_split = shares

        def report(share: float, _: object) -> bool:
            on_progress(share)
            return True  # False would cancel the loading.

        options.progress_callback = llama_cpp.llama_progress_callback(report)
        self.handle = llama_cpp.llama_model_load_from_file(
            str(path).encode(errors="surrogateescape"), options
        )
        if not self.handle:
            raise library.failure()

        self.layers: int = llama_cpp.llama_model_n_layer(self.handle) + 1  # The output counts as a layer.
        self.gpu_layers = min(layers, self.layers) if self.gpus else 0
        self.vocab_size: int = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.handle))
        self.context_length: int = llama_cpp.llama_model_n_ctx_train(self.handle)
        self.window_tokens: int = llama_cpp.llama_model_n_swa(self.handle)

    @property
    def is_recurrent(self) -> bool:
        """Tells whether any layer has a recurrent state."""
        return bool(
            llama_cpp.llama_model_is_recurrent(self.handle) or llama_cpp.llama_model_is_hybrid(self.handle)
        )

    @property
    def is_autoregressive(self) -> bool:
        return not (
            llama_cpp.llama_model_has_encoder(self.handle) or llama_cpp.llama_model_is_diffusion(self.handle)
        )
