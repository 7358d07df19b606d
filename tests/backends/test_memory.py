"""Layers declare their memory and their ops. Sizes, offsets and refusals follow from that."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from tests.support import FIXTURES
from tests.support.judge import BASE, GREEDY
from warmstate import Engine
from warmstate.backends.activation import IDENTITY
from warmstate.backends.batch import Batch
from warmstate.backends.memory import (
    AttentionShape,
    MemoryKind,
    MemoryShape,
    RecentShape,
    convolution_history,
    recurrent_state,
)
from warmstate.backends.ops import Mamba2, Origin, ShortConvolution
from warmstate.backends.support import TORCH, check_support
from warmstate.backends.torch.backend import TorchBackend
from warmstate.cache.spans import LinearStateCacheOp, Span
from warmstate.cache.windows import Window
from warmstate.core.backend_choice import find_model
from warmstate.core.plan import Chunk
from warmstate.errors import ModelError
from warmstate.executor.executor import make_backend
from warmstate.executor.setup import ExecutorSetup
from warmstate.models.layers.recurrent import GatedConvolution

MODELS = FIXTURES / "models"
FULL = AttentionShape(2, 1, 16, 0.25)
PAIRS = {
    "paged": (FULL, AttentionShape(2, 2, 32, 0.2)),
    "window": (AttentionShape(2, 1, 16, 0.25, window=8), AttentionShape(2, 2, 32, 0.2, window=5)),
    "convolution": (convolution_history(2, 16), convolution_history(3, 48)),
    "recurrent": (recurrent_state(48, 16 * 16), recurrent_state(64, 32 * 16)),
}


def test_equal_shapes_share_a_group_and_a_slot_holds_the_kinds_in_a_fixed_order():
    ring, state, history = PAIRS["window"][0], recurrent_state(16, 100), convolution_history(2, 16)
    shapes = {"a": RecentShape(3), "b": ring, "c": FULL, "d": history, "e": state, "f": FULL, "g": state}
    memory = MemoryShape.gather(shapes)
    assert [group.layers for group in memory.groups] == [("c", "f"), ("e", "g"), ("d",), ("a",), ("b",)]
    starts = {name: own.start for name, own in memory.state_ranges("bfloat16").items() if own.stop}
    assert starts == {"e": 0, "g": 592, "d": 1184, "a": 1312, "b": 1376}
    assert (
        memory.sizes("bfloat16") == (128, 1376, 8, 64) and memory.sizes("bfloat16").checkpoint_bytes == 1888
    )
    assert memory.journal_floats == 2 * 16 + 32


def layer_on(ops, name, shape):
    """Returns a function that runs one layer of this shape on the first columns of its input."""
    pick = np.random.default_rng(0)

    def vector(*size):
        return ops.vector(pick.uniform(-1, 0, size).astype(np.float32))

    def attend(x):
        keys = shape.kv_heads * shape.head_dim
        q = ops.columns(x, 0, shape.heads * shape.head_dim)
        q, k, v = (
            ops.repeat(each, 1) for each in (q, ops.columns(x, 64, 64 + keys), ops.columns(x, 16, 16 + keys))
        )
        return ops.attention(q, k, v, name)

    if shape.kind is MemoryKind.CONVOLUTION_HISTORY:
        taps, channels = (3, 16) if shape == PAIRS["convolution"][0] else (4, 48)
        convolution = ShortConvolution(vector(taps, channels), taps, 1, IDENTITY)
        return lambda x: ops.convolve(ops.columns(x, 0, channels), convolution, name)
    if shape.kind is MemoryKind.RECURRENT_STATE:
        channels = shape.journal_floats
        parameters = vector(4, channels), vector(channels), vector(1), vector(1), vector(1)
        scan = Mamba2(1, channels - 32, 1, 16, *parameters, (0.0, 9.0))
        return lambda x: ops.mamba2(ops.columns(x, 0, channels), ops.columns(x, 70, 71), scan, name)
    return attend


def last_output(backend, shapes, wanted):
    """Runs all the layers for two steps, with their memory moved elsewhere in between."""
    ops = make_backend(ExecutorSetup("", Path(), threads=1, backend=backend, device="cpu"))
    layers = {name: layer_on(ops, name, shape) for name, shape in shapes.items()}
    ops.finish_loading(Origin("no weights", [], "", lambda: None))
    ops.allocate(MemoryShape.gather({"unused": FULL} | shapes), 1, 16, 4, 2, 4)
    inputs = np.random.default_rng(1).standard_normal((20, 128), np.float32)

    def forward():
        x = ops.inputs(128)
        return {name: layer(x) for name, layer in layers.items()}[wanted]

    windows = Window(0, np.array([0, 1], np.int32)), Window(0, np.array([3, 2], np.int32))

    def step(start, stop, slot):
        rows, pages = np.arange(start, stop, dtype=np.int32), np.arange(20, dtype=np.int32) + 30 * slot
        span = Span(start, stop, LinearStateCacheOp(slot), start > 0)
        batch = Batch([Chunk(rows, rows, [span], pages, window=windows[slot])], 1)
        batch.inputs = inputs[rows]
        return ops.run(forward, batch).copy()

    step(0, 17, slot=0)
    ops.write_kv(np.arange(30, 47), ops.read_kv(np.arange(17)))
    if any(shape.state_bytes("bfloat16") for shape in shapes.values()):
        ops.write_state(1, ops.read_state(0))
    if any(shape.kind is MemoryKind.SLIDING_WINDOW for shape in shapes.values()):
        ops.write_windows(windows[1], 17, ops.read_windows(windows[0], 17))
    output = step(17, 20, slot=1)
    ops.close()
    return output


@pytest.mark.parametrize(
    ("backend", "kind"),
    [(b, kind) for b in ("cpu", "torch") for kind in PAIRS if (b, kind) != ("torch", "paged")],
)
def test_two_shapes_of_one_kind_give_what_each_gives_alone(backend, kind):
    shapes = dict(zip("ab", PAIRS[kind], strict=True))
    for name, shape in shapes.items():
        alone = last_output(backend, {name: shape}, name)
        assert alone.all() and np.array_equal(last_output(backend, shapes, name), alone)


@pytest.fixture
def uneven(model, tmp_path):
    """One full attention layer has each of its KV heads twice, which changes its shape but no result."""
    folder = shutil.copytree(model("gemma-unified"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    for name in tensors:
        if re.search(r"layers\.3\.self_attn\.[kv]_proj", name):
            tensors[name] = tensors[name].view(2, 32, -1).repeat_interleave(2, dim=0).flatten(0, 1)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["per_layer_config"] = {"1": {"num_key_value_heads": 2}, "3": {"num_key_value_heads": 4}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_model_with_two_shapes_of_paged_kv_runs_on_the_cpu_cold_and_from_disk(model, uneven, tmp_path):
    assert [shape.kv_heads for shape in find_model(uneven).memory.paged_groups] == [2, 4]
    with Engine(model("gemma-unified"), cache_memory="8MiB") as engine:
        expected = engine.generate(BASE, **GREEDY).logprobs
    for tier in (None, "disk"):
        with Engine(uneven, cache_memory="8MiB", cache_dir=tmp_path / "cache") as engine:
            reply = engine.generate(BASE, **GREEDY)
        assert (reply.cache.tier, reply.logprobs) == (tier, expected)


def test_a_backend_that_holds_one_shape_of_a_kind_refuses_two(uneven):
    refusal = "^the torch backend lacks paged KV in more than one shape, .*: use --backend cpu$"
    with pytest.raises(ModelError, match=refusal):
        Engine(uneven, backend="torch", device="cpu")
    states = MemoryShape.gather(dict(zip("abc", (FULL, *PAIRS["recurrent"]), strict=True)))
    with pytest.raises(ModelError, match="triton backend lacks recurrent state in more than one shape"):
        check_support("triton", {"mamba2"}, states)


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("gemma3", "add_mlp(gelu)"),
        ("gemma4_moe", "add_experts(gelu)"),
        ("gpt_oss", "add_experts(clamped)"),
        ("lfm2", "convolve"),
        ("nemotron_h", "add_mlp(relu2)"),
        ("qwen4_exp", "convolve"),
    ],
)
def test_the_triton_backend_names_the_op_that_it_lacks(name, op):
    with pytest.raises(ModelError) as refusal:
        Engine(MODELS / name, backend="triton")
    assert str(refusal.value) == (
        f"the triton backend lacks the op {op}, which this model needs: use --backend torch or --backend cpu"
    )


def test_the_torch_backend_runs_every_family_but_inkling():
    folders = [folder for folder in MODELS.iterdir() if not folder.name.startswith("inkling")]
    assert {op for folder in folders for op in find_model(folder).config.needed_ops()} == TORCH.ops


def test_a_new_op_runs_on_the_cpu_and_is_refused_elsewhere(monkeypatch):
    monkeypatch.setattr(GatedConvolution, "ops", {"new_op"})
    with Engine(MODELS / "lfm2", cache_memory="1MiB") as engine:
        assert engine.generate([5, 6], max_tokens=1, ignore_eos=True).tokens
    for backend in ("torch", "triton"):
        with pytest.raises(
            ModelError, match=f"^the {backend} backend lacks the op new_op, .*: use --backend cpu$"
        ):
            Engine(MODELS / "lfm2", backend=backend, device="cpu")


def test_a_missing_op_that_no_layer_declared_is_also_refused_at_load(monkeypatch):
    monkeypatch.delattr(TorchBackend, "add_mlp")
    with pytest.raises(ModelError, match="^the torch backend lacks the op add_mlp, .*: use --backend cpu$"):
        Engine(MODELS / "lfm2", backend="torch", device="cpu", cache_memory="1MiB")
