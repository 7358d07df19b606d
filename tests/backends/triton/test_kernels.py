"""Compares single kernels, at sizes that the small models do not reach, with float64 and with themselves."""

from contextlib import closing

import numpy as np
import pytest
import torch

from tests.backends.triton.interpreter import DEVICE
from tests.support.weights.model_files import FOLDER, TYPE_FILES, decoded
from warmstate.backends.batch import Batch
from warmstate.backends.matrix import FLOAT_TYPES, QUANTISED_TYPES, Matrix
from warmstate.backends.memory import AttentionShape, MemoryShape, recurrent_state
from warmstate.backends.ops import DeltaRule, Experts, Mamba2, Mlp
from warmstate.backends.torch.backend import TorchBackend
from warmstate.backends.triton import matmul
from warmstate.backends.triton.backend import TritonBackend
from warmstate.cache.spans import LinearStateCacheOp, Span
from warmstate.core.plan import Chunk
from warmstate.models.formats.gguf import read_gguf
from warmstate.models.formats.tensors import Tensors

ATTENTION = AttentionShape(heads=3, kv_heads=1, head_dim=48, scale=0.3)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def on_device(values):
    return torch.from_numpy(values).to(DEVICE)


def matrix_of(values):
    return Matrix("matrix", "F32", *values.shape, lambda rows: values[rows].view(np.uint8))


def triton_backend(kv_dtype="float32", quantize=None):
    return TritonBackend(1, kv_dtype, DEVICE, quantize)


def rows_of(weight, count):
    return matmul.embed(torch.arange(count, dtype=torch.int32, device=DEVICE), weight, 1.0).cpu().numpy()


def batch_of(start, stop, pages, inputs):
    span = Span(start, stop, LinearStateCacheOp(0), linear_state_initialized=start > 0)
    positions = np.arange(start, stop, dtype=np.int32)
    batch = Batch([Chunk(positions, positions, [span], pages)], 1)
    batch.inputs = inputs
    return batch


def test_every_gguf_type_keeps_its_values_and_about_its_size():
    backend, seen = triton_backend(), set()
    for file in TYPE_FILES:
        places = read_gguf(FOLDER / file)[1]
        with closing(Tensors(places)) as tensors:
            for name, place in places.items():
                if len(place.shape) == 2 and place.dtype not in seen:
                    seen.add(place.dtype)
                    # Two of its rows go side by side, so that there is more than one header.
                    narrow = tensors.matrix(name, *place.shape).take(np.arange(128) % place.shape[0])
                    data = narrow.read(np.arange(128)).reshape(64, -1)
                    matrix = Matrix(name, place.dtype, 64, 2 * narrow.columns, data.__getitem__)
                    weight, expected = backend.matrix(matrix), decoded(matrix)
                    assert np.array_equal(rows_of(weight, 16), expected[:16]), place.dtype
                    if place.dtype.startswith(("Q4", "Q5", "Q6", "Q8", "Q3", "IQ4", "MX")):
                        assert weight.total_bytes <= 1.07 * data.nbytes, place.dtype
    assert seen == {*FLOAT_TYPES, *QUANTISED_TYPES}


@pytest.mark.parametrize(
    ("kv_dtype", "quantize", "role", "rounding"),
    [
        ("float32", None, "body", 1e-9),
        ("bfloat16", None, "body", 0.002),
        ("bfloat16", "int8", "body", 0.006),
        ("bfloat16", "int4", "body", 0.075),
        ("bfloat16", "int4", "head", 0.038),
    ],
)
def test_a_split_product_is_right_and_the_same_in_any_row(kv_dtype, quantize, role, rounding):
    values, x = normal(130, 1100), normal(131, 1100)
    backend = triton_backend(kv_dtype, quantize)
    weight = backend.matrix(matrix_of(values), role)
    assert weight.layout.splits > 1
    assert np.sqrt(np.mean((rows_of(weight, 16) - values[:16]) ** 2)) < rounding
    together = backend.multiply(x, weight, 130)
    error = np.sqrt(np.mean((together - x.astype(np.float64) @ values.T) ** 2) / 1100)
    assert error < 1e-6 + 1.5 * rounding
    assert np.array_equal(backend.multiply(x[[130, 77]], weight, 40), together[[130, 77], :40])


def test_quantising_leaves_zeros_and_constant_rows_finite():
    values = np.repeat(np.array([[0], [1], [-1], [1e-20]], np.float32), 64, axis=1)
    for quantize in ("int8", "int4"):
        weight = triton_backend(quantize=quantize).matrix(matrix_of(values))
        assert np.abs(rows_of(weight, 4) - values).max() < 0.01


@pytest.mark.parametrize(
    ("kv_dtype", "start", "tolerance"), [("bfloat16", 8440, 0.01), ("float32", 250, 1e-5)]
)
def test_attention_over_many_splits_is_right_and_the_same_in_any_chunks(kv_dtype, start, tolerance):
    """The rows cross the end of a run of keys, and the first case comes round to the first split again."""
    stop, backend = start + 24, triton_backend(kv_dtype)
    backend.allocate(MemoryShape.gather({"only": ATTENTION}), 1, 16, 600, 0)
    pages = np.random.default_rng(0).permutation(9600).astype(np.int32)
    kv = torch.from_numpy(normal(stop, 2, 48)).to(getattr(torch, kv_dtype))
    backend.kv.fill_(torch.nan)
    backend.write_kv(pages[:start].astype(np.int64), kv[:start].flatten(1).view(torch.uint8).numpy())
    q = normal(24, 3 * 48)
    inputs = np.concatenate([q, kv[start:].float().flatten(1).numpy()], axis=1)

    def forward():
        return backend.attention(*backend.inputs(0).split([3 * 48, 48, 48], dim=1), layer="only")

    def run(first, end):
        return backend.run(forward, batch_of(start + first, start + end, pages, inputs[first:end])).copy()

    alone = [run(0, 1), run(1, 9)]
    together = run(0, 24)
    assert np.array_equal(np.concatenate(alone), together[:9])
    keys, values = kv.double().unbind(1)
    scores = 0.3 * torch.from_numpy(q).double().view(24, 3, 48) @ keys.T
    scores.masked_fill_(torch.arange(stop) > torch.arange(start, stop)[:, None, None], -torch.inf)
    assert np.abs(together - (scores.softmax(2) @ values).flatten(1).numpy()).max() < tolerance


@pytest.mark.parametrize("kind", ["delta rule", "mamba2"])
def test_recurrences_of_several_strips_and_odd_sizes_agree_with_torch(kind):
    heads, keys, values = 2, 96, 12
    channels = 2 * keys + heads * values
    state = recurrent_state(channels, heads * keys * values)
    shape = MemoryShape.gather({"attention": ATTENTION, "first": state, "second": state})
    inputs = normal(21, channels + heads * values + 2 * heads)
    inputs[:, -1] -= 8  # This step is so small that 1 + it would lose digits.

    def outputs(backend):
        conv, decay = backend.vector(normal(4, channels)), backend.vector(np.float32([-0.1, -0.02]))
        bias, other = backend.vector(normal(heads)), backend.vector(normal(channels))
        rule = DeltaRule(1, heads, keys, values, False, conv, decay, bias, other[:values], 1e-6)
        scan = Mamba2(heads, values, 1, keys, conv, other, decay, bias, other[:heads], (0.0, 1.5))
        backend.allocate(shape, 1, 16, 2, 2)

        def forward():
            parts = backend.inputs(0).split([channels, heads * values, heads, heads], dim=1)
            x, z, beta, dt = (part.contiguous() for part in parts)
            return (
                backend.mamba2(x, dt, scan, "second")
                if kind == "mamba2"
                else backend.delta_rule(x, z, beta, dt, rule, "second")
            )

        pages = np.arange(32, dtype=np.int32)
        cuts = [(0, 1), (1, 3), (3, 21)]
        return np.concatenate(
            [backend.run(forward, batch_of(*cut, pages, inputs[slice(*cut)])).copy() for cut in cuts]
        )

    expected = outputs(TorchBackend(1, "float32", "cpu"))
    assert np.abs(outputs(triton_backend()) - expected).max() < 1e-5 * np.abs(expected).max()


def test_experts_with_more_rows_than_a_tile_agree_with_torch_and_with_a_lone_row():
    x = normal(180, 40)

    def outputs(backend, x):
        shapes = [(5 * 72, 40), (5 * 72, 41), (5 * 40, 72)]
        gate, up, down = (
            backend.matrix(
                matrix_of(np.ascontiguousarray(normal(*shape)[:, : 40 if n < 2 else 72]) / 8), experts=5
            )
            for n, shape in enumerate(shapes)
        )
        experts = Experts(backend.matrix(matrix_of(normal(5, 40)), "exact"), Mlp(gate, up, down), 3, False)
        total = on_device(x.copy())
        backend.add_experts(total, on_device(x), experts, 0.5)
        return total.cpu().numpy()

    together = outputs(triton_backend(), x)
    assert np.abs(together - outputs(TorchBackend(1, "float32", DEVICE), x)).max() < 1e-4
    assert np.array_equal(outputs(triton_backend(), x[177:178]), together[177:178])
