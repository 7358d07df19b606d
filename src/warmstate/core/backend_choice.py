"""Finds a model, and decides whether our own kernels run it or llama.cpp's."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from warmstate.api.options import EngineOptions
from warmstate.backends.llama.installation import probe, what_is_missing
from warmstate.core.memory_estimate import ONLY_GGUF, approve_download
from warmstate.errors import ModelError
from warmstate.models.hub.locate import Location, locate
from warmstate.models.inventory import weight_sizes
from warmstate.models.model import Encoder, Model, ModelMetadata, read_gguf_metadata, read_model
from warmstate.models.pooling import Pooling, check_decoder_pooling, yes_or_no_pooling
from warmstate.models.unapplied import UnappliedError


def find_model(name: str | Path, options: EngineOptions | None = None) -> ModelMetadata:
    """Returns a `Model` or an `Encoder` for our own kernels, or the metadata alone for llama.cpp's.

    Weights are downloaded only if the model seems to be one that runs and fits.
    """
    options = options or EngineOptions()
    return open_model(locate_model(name, options), options)


def locate_model(name: str | Path, options: EngineOptions) -> Location:
    backend, reason = options.asked_backend
    if backend == "llama" and (missing := what_is_missing()):
        raise ModelError(f"{reason}, but the llama backend needs {missing}")
    return locate(str(name), partial(approve_download, options))


def open_model(location: Location, options: EngineOptions) -> ModelMetadata:
    """Does what `find_model` does, for a model that is on this machine already."""
    backend, reason = options.asked_backend
    if location.path.is_dir():
        if backend == "llama":
            raise ModelError(ONLY_GGUF.format(reason=reason, name=location.name))
        model = _with_pooling(read_model(location), options)
        return replace(model, backend_reason=reason or "the model is not a GGUF file")
    if backend == "llama":
        return replace(read_gguf_metadata(location), backend_reason=reason)
    try:
        model = read_model(location)
        weight_sizes(model)  # This checks every tensor.
    except ModelError as refusal:
        return _instead_of_our_kernels(location, refusal, is_open=backend is None)
    model = _with_pooling(model, options)
    if backend or model.pooling:
        return replace(model, backend_reason=reason or "the model embeds or reranks")
    return _on_a_gpu_if_any(model, location, options)


def _with_pooling(model: Model | Encoder, options: EngineOptions) -> Model | Encoder:
    """Applies --pooling, which overrides what the model's files say."""
    kind, ranks = options.pooling, bool(model.pooling and model.pooling.ranks)
    if isinstance(model, Encoder) and options.uses_torch:
        raise ModelError(f"{model.name} is an encoder, which only the cpu backend runs")
    if kind is None or (kind == "rank" and ranks):
        return model
    if kind == "rank" and not (isinstance(model, Model) and model.generates):
        raise ModelError(
            f"--pooling rank needs a classifier or a model that generates, and {model.name} has neither"
        )
    if kind == "rank":
        return replace(model, pooling=yes_or_no_pooling(model.places))
    if isinstance(model, Model):
        check_decoder_pooling(kind)
    return replace(model, pooling=Pooling(kind))


def _instead_of_our_kernels(location: Location, refusal: ModelError, is_open: bool) -> ModelMetadata:
    try:
        metadata = read_gguf_metadata(location)
    except ModelError:
        raise refusal from None  # No backend could run the file.
    if missing := what_is_missing():
        raise ModelError(f"{refusal}. The llama backend may run it, and needs {missing}") from refusal
    if not is_open or (isinstance(refusal, UnappliedError) and not refusal.is_known_to_llama_cpp):
        raise ModelError(f"{refusal}. --backend llama may run it") from refusal
    cause = str(refusal).partition(";")[0]  # The rest lists what our kernels do support.
    return replace(metadata, backend_reason=f"our own kernels refuse the file: {cause}")


def _on_a_gpu_if_any(model: ModelMetadata, location: Location, options: EngineOptions) -> ModelMetadata:
    if missing := what_is_missing():
        return replace(model, backend_reason=f"a GPU would need {missing}")
    if options.replicas > 1:
        return replace(model, backend_reason="the replicas would all take the same GPU")
    found = probe(location.path)
    if found.has_gpu:
        return replace(read_gguf_metadata(location), backend_reason="it finds a GPU")
    reason = f"llama.cpp cannot run the file: {found.problem}" if found.problem else "llama.cpp finds no GPU"
    return replace(model, backend_reason=reason)
