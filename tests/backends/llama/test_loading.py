"""A model gets the backend and the context that suit it, or a message that says what to try."""

from functools import partial

import numpy as np
import pytest

from tests.backends.llama.models import FOREIGN, HYBRID
from tests.backends.llama.rig import Rig
from tests.support import FIXTURES
from tests.support.servers import run_cli
from tests.support.weights import gguf_files
from warmstate import Engine
from warmstate.api.options import EngineOptions
from warmstate.backends.llama import probe, sizing
from warmstate.backends.llama.context import ContextShape
from warmstate.backends.llama.installation import Probe
from warmstate.backends.llama.library import DISCRETE, Gpu, Library, OutOfMemoryError
from warmstate.backends.llama.memory import MemorySizes
from warmstate.backends.llama.sizing import Demand, default_sequences
from warmstate.core import backend_choice
from warmstate.core.plan import MAX_DRAFTS
from warmstate.errors import ModelError
from warmstate.executor import llama_model
from warmstate.models.model import Model

GIB = 1 << 30
MIXTURE = FIXTURES / "gguf/qwen3_moe-BF16.gguf"
QWEN_27B = MemorySizes(row_bytes=65536, fixed_state_bytes=157_000_000, window_bytes=0)


def choice(file, **options):
    model = backend_choice.find_model(file, EngineOptions(**options))
    return "ours" if isinstance(model, Model) else "llama", model.backend_reason


@pytest.fixture
def gpu(monkeypatch):
    """llama.cpp seems to have a GPU, though it computes on the CPU. The list holds the GPU's free bytes."""
    free = [8 * GIB]
    monkeypatch.setattr(Library, "gpus", lambda self, names=None: [Gpu(0, "CUDA0", "a test card", DISCRETE)])
    monkeypatch.setattr(Library, "free_bytes", lambda self, gpu: free[0])
    return free


def test_a_gpu_is_taken_unless_the_flags_or_the_file_rule_it_out(monkeypatch):
    has_gpu = not Rig(HYBRID).info.device.startswith("the CPU")
    assert choice(HYBRID) == (("llama", "it finds a GPU") if has_gpu else ("ours", "llama.cpp finds no GPU"))
    assert choice(HYBRID, n_gpu_layers=0) == ("llama", "--n-gpu-layers was given")
    monkeypatch.setattr(backend_choice, "probe", lambda path: Probe(has_gpu=True))
    assert choice(HYBRID) == ("llama", "it finds a GPU")
    assert choice(HYBRID, backend="cpu") == ("ours", "--backend cpu was given")
    assert choice(HYBRID, quantize="int8") == ("ours", "--quantize was given")
    assert choice(FIXTURES / "models/qwen3") == ("ours", "the model is not a GGUF file")


def test_the_probe_passes_over_a_gpu_for_a_file_that_only_our_kernels_read(gpu):
    assert probe._probe(HYBRID).has_gpu
    found = probe._probe(FIXTURES / "gguf/gemma4_moe-BF16.gguf")
    assert not found.has_gpu and "'token_embd.weight' has wrong shape" in found.problem
    Rig(HYBRID)  # This takes over llama.cpp's log, since the probe's has gone.


def test_a_broken_installation_leaves_our_own_kernels_and_says_why(monkeypatch, tmp_path):
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path))
    backend, reason = choice(HYBRID)
    assert backend == "ours" and "Shared library" in reason
    with pytest.raises(ModelError, match="llama-cpp-python cannot be loaded"):
        Engine(HYBRID, backend="llama")


def as_grok(path):
    """Grok's layers are a mixture's with two more norms, and llama.cpp stores its values transposed."""
    metadata, tensors = gguf_files.read(MIXTURE)
    metadata = {key.replace("qwen3moe.", "grok."): value for key, value in metadata.items()}
    tensors = {
        name: each for name, each in tensors.items() if not name.endswith(("q_norm.weight", "k_norm.weight"))
    }
    for name in ("attn_output_norm", "layer_output_norm"):
        tensors |= {f"blk.{layer}.{name}.weight": tensors["output_norm.weight"] for layer in (0, 1)}
    return gguf_files.write(path, metadata | {"general.architecture": "grok"}, tensors)


def with_nan(path):
    metadata, tensors = gguf_files.read(FOREIGN)
    data, kind = tensors["output_norm.weight"]
    return gguf_files.write(path, metadata, tensors | {"output_norm.weight": (data * np.nan, kind)})


@pytest.mark.parametrize(
    ("make", "flags", "message"),
    [
        (as_grok, [], "the architecture 'grok' cannot be cached"),
        (with_nan, [], "gives NaN or infinite logits"),
        (
            partial(gguf_files.changed, HYBRID, **{"general.architecture": "new"}),
            [],
            "architecture: 'new'",
        ),
        (partial(gguf_files.changed, HYBRID, **{"qwen35.next_year": 2}), [], "--backend llama may run it"),
        (
            partial(gguf_files.changed, HYBRID, **{"qwen35.attention.causal": False}),
            [],
            "one token after another",
        ),
        (lambda path: FOREIGN, ["--backend", "cpu"], "--backend llama may run it"),
        (lambda path: FOREIGN, ["-ctk", "q8_0"], "with -ctk q8_0 -ctv f16"),
        (lambda path: FOREIGN, ["--backend", "llama", "--device", "CUDA9"], "has no device 'CUDA9'"),
        (lambda path: FOREIGN, ["-ts", "1,1,1,1,1,1,1,1,1"], "--tensor-split has 9 shares"),
        (lambda path: FIXTURES / "models/qwen3", ["-ngl", "99"], "reads only GGUF files"),
    ],
)
def test_what_cannot_run_gets_a_message_that_names_the_cause(tmp_path, make, flags, message):
    result = run_cli("serve", make(tmp_path / "file"), "--port", 0, "--no-disk-cache", *flags)
    assert result.returncode == 1 and message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("room", "shape"),
    [
        (0, ContextShape(1, 4096, 0)),
        (GIB, ContextShape(4, 4405, 0)),
        (6 * GIB, ContextShape(4, 86325, 0)),
        (14 * GIB, ContextShape(4, 181463, 3)),
        (60 * GIB, ContextShape(4, 262144, 7)),
    ],
)
def test_a_small_gpu_spends_nothing_on_rollback_and_a_large_one_holds_the_whole_context(room, shape):
    demand = Demand(
        QWEN_27B,
        least_tokens=4096,
        longest_request=262144,
        sequences=default_sequences(QWEN_27B, 32),
        wants_rollback=True,
    )
    assert demand.shape_within(room) == shape and (not room or demand.bytes_of(shape) <= room)


def test_a_recurrent_model_drafts_only_if_it_can_roll_back_and_that_would_pay(monkeypatch):
    assert Rig(HYBRID).info.limits.drafts == 7 and Rig(FOREIGN).info.limits.drafts == 0
    monkeypatch.setattr(sizing, "MAX_TIMED_COST", 0)
    assert Rig(HYBRID).info.limits.drafts == 0 and Rig(MIXTURE).info.limits.drafts == MAX_DRAFTS


def test_the_context_is_what_the_gpu_has_room_for(gpu):
    gpu[0] = GIB + (2 << 20)
    info = Rig(MIXTURE, max_model_len=None).info
    assert "CUDA0 (a test card) for 3 of 3 layers" in info.device
    assert info.limits.tokens == pytest.approx((2 << 20) / info.sizes.kv_bytes_per_token, rel=0.01)
    assert info.fingerprint != Rig(MIXTURE, n_gpu_layers=0).info.fingerprint
    gpu[0] = 1 << 20
    with pytest.raises(
        ModelError, match="context of 30000 tokens takes .* Try a lower -c.* --n-cpu-moe N.* -ngl N"
    ):
        Rig(MIXTURE, max_model_len=30000)


def test_a_context_that_the_driver_refuses_is_made_smaller(gpu, monkeypatch):
    def frugal(weights, shape, settings):
        if shape.tokens > 5000:
            raise OutOfMemoryError("failed to allocate")
        return make(weights, shape, settings)

    make = llama_model.Context
    monkeypatch.setattr(llama_model, "Context", frugal)
    assert Rig(HYBRID, max_model_len=None).info.limits.tokens == 4096
    with pytest.raises(ModelError, match="Try a lower -c; or -ctk q8_0 -ctv q8_0; or -ngl N"):
        Rig(HYBRID, max_model_len=6000)
