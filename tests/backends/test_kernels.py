import ctypes
import hashlib
import os
import platform
import subprocess
import sys
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from tests.support.bare_backend import attended, exact_in_int8, heads_of, in_memory, products
from tests.support.judge import slow_except
from warmstate.backends.cpu.backend import CpuBackend
from warmstate.backends.cpu.ops.experts import ChooseArgs, choose
from warmstate.backends.cpu.runtime.compiler import Compiler, source_digest
from warmstate.backends.cpu.runtime.program import Buffer
from warmstate.backends.cpu.runtime.simd import longs
from warmstate.backends.cpu.runtime.stages import Stages
from warmstate.backends.cpu.runtime.structs import pack
from warmstate.backends.cpu.weights import compact
from warmstate.backends.matrix import (
    BLOCK_SIZES,
    FLOAT_TYPES,
    FP8_TYPES,
    MATRIX_TYPES,
    row_bytes,
)
from warmstate.backends.ops import Origin

# A block's float16 values lie at these offsets, unless it has just one at its start.
SCALE_OFFSETS = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    **dict.fromkeys(("MXFP4", "NVFP4", "IQ1_M"), ()),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
    "PTQ1_0": (26,),
    **dict.fromkeys(FP8_TYPES, ()),
}


def random_matrix(dtype, rows, columns):
    """Quantised blocks are random bytes, so that every bit of the layout matters."""
    pick = np.random.default_rng(0)
    if dtype in FLOAT_TYPES:
        values = pick.standard_normal((rows, columns), np.float32)
        stored = {
            "F32": values,
            "F16": values.astype(np.float16),
            "BF16": (values.view(np.uint32) >> 16).astype(np.uint16),
        }
        return in_memory(stored[dtype].view(np.uint8), dtype, columns)
    data = pick.integers(0, 256, (rows, row_bytes(dtype, columns)), np.uint8)
    blocks = data.reshape(-1, BLOCK_SIZES[dtype][1])
    if dtype == "MXFP4":
        blocks[:, 0] = pick.choice([0, 1, 2, *range(120, 128)], len(blocks))
    if dtype in FP8_TYPES:
        data[data & 0x7F == 0x7F] = 0  # These are NaN.
    if dtype in FP8_TYPES[1:]:
        blocks[:, :4] = pick.uniform(-0.01, 0.01, (len(blocks), 1)).astype(np.float32).view(np.uint8)
    if dtype == "IQ1_M":
        blocks[:, -1] &= 0xBF  # This clears the top bit of its scattered float16's exponent.
    for offset in SCALE_OFFSETS.get(dtype, (0,)):
        blocks[:, offset : offset + 2] = (
            pick.uniform(-0.01, 0.01, (len(blocks), 1)).astype(np.float16).view(np.uint8)
        )
    return in_memory(data, dtype, columns)


# Each type compiles a kernel of its own, so the quick suite has one type for each way of reading weights.
QUICK_TYPES = (*FLOAT_TYPES, "Q8_0", "Q4_0", "Q4_K", "Q6_K", "IQ4_NL", "MXFP4", "PTQ1_0", "F8_E4M3_32")


@pytest.mark.parametrize("dtype", slow_except(MATRIX_TYPES, *QUICK_TYPES))
def test_every_format_keeps_its_values_in_every_tile_shape(dtype):
    check_every_tile_shape(random_matrix(dtype, 83, 512))


@pytest.mark.parametrize(
    ("dtype", "columns"), slow_except([("NVFP4", 80), ("F8_E4M3_128", 144), ("BF16", 512)], ("NVFP4", 80))
)
def test_so_it_does_with_a_scale_for_each_row_and_a_short_last_block(dtype, columns):
    scales = np.random.default_rng(0).uniform(-2, 2, 83).astype(np.float32)
    check_every_tile_shape(replace(random_matrix(dtype, 83, columns), scales=scales.__getitem__))


@pytest.mark.parametrize("dtype", slow_except(["Q4_K", "Q6_K", "Q8_0", "IQ3_XXS"], "Q4_K", "Q6_K"))
def test_rows_that_share_one_pass_over_the_weights_keep_their_bits(dtype):
    """The matrix is so wide that its rows are not shared out among the threads."""
    scales = np.random.default_rng(0).uniform(-2, 2, 600).astype(np.float32)
    matrix = replace(random_matrix(dtype, 600, 512), scales=scales.__getitem__)
    x = np.random.default_rng(1).standard_normal((128, 512), np.float32)
    whole, *parts = products(matrix, x, [128, 63, 31, *range(1, 18)])
    for part in parts:
        assert np.array_equal(part, whole[: len(part)])


def check_every_tile_shape(matrix):
    x = exact_in_int8(357, matrix.columns)
    whole, *parts = products(matrix, x, [357, 89, 29, *range(1, 14)])
    expected = x.astype(np.float64) @ matrix.floats().T.astype(np.float64)
    assert np.abs(whole - expected).max() < 5e-6 * np.abs(expected).max()
    for part in parts:
        assert np.array_equal(part, whole[: len(part)])


def largest_codes_and_inputs(dtype):
    block_values, block_bytes = BLOCK_SIZES[dtype]
    blocks = np.empty((5, 256 // block_values, block_bytes), np.uint8)
    blocks[:] = np.array([0x00, 0x77, 0x7F, 0x80, 0xFF], np.uint8)[:, None, None]
    for offset in SCALE_OFFSETS.get(dtype, (0,)):
        blocks[..., offset : offset + 2] = np.ones(1, np.float16).view(np.uint8)
    if dtype == "Q6_K":
        blocks[..., 192:208] = 1  # These are the scales, and a zero would hide the lowest codes.
    if dtype == "MXFP4":
        blocks[..., 0] = 127
    x = np.resize(np.array([127, -127, -127], np.float32), 100)[:, None].repeat(256, axis=1)
    return in_memory(blocks.reshape(5, -1), dtype, 256), x


@pytest.mark.parametrize("dtype", ["Q8_0", "Q4_0", "Q5_0", "Q5_1", "Q6_K", "IQ4_NL", "MXFP4"])
def test_the_largest_codes_and_inputs_overflow_no_sum(dtype):
    """Some processors add products in 16 bits. Random codes stay far from that limit."""
    matrix, x = largest_codes_and_inputs(dtype)
    for result in products(matrix, x, [100, 4, 2, 1]):
        assert np.allclose(result, x[: len(result)].astype(np.float64) @ matrix.floats().T, rtol=1e-6, atol=0)


@pytest.mark.parametrize("wild_rows", [range(70), range(150)])
def test_bf16_weights_of_any_range_keep_their_values(wild_rows):
    """One-hot inputs read each weight back. The middle rows decide whether 12 bits are used."""
    pick = np.random.default_rng(0)
    floors = np.full((150, 1), 125 << 7)
    floors[wild_rows] = pick.integers(20 << 7, 125 << 7, (len(wild_rows), 1))
    halves = pick.integers(floors, 140 << 7, (150, 112)) | pick.integers(0, 2, (150, 112)) << 15
    halves[:3], halves[3:6, ::2] = 0, 0
    matrix = in_memory(halves.astype(np.uint16).view(np.uint8), "BF16", 112)
    assert compact.suits(matrix) == (len(wild_rows) < 75)
    for read in products(matrix, np.eye(112, dtype=np.float32), [112, 1, 3, 8]):
        assert np.array_equal(read, matrix.floats().T[: len(read)])


@pytest.mark.parametrize(("tiny_share", "bits"), [(0.0, 12), (0.02, 12), (0.06, 16), (0.9, 16)])
def test_twelve_bits_never_make_a_matrix_larger(tiny_share, bits):
    values = random_matrix("F32", 256, 512).floats()
    tiny = np.random.default_rng(0).random(values.shape) < tiny_share
    tiny[120:150] = False  # These rows are sampled.
    halves = (np.where(tiny, values * 2.0**-20, values).view(np.uint32) >> 16).astype(np.uint16)
    matrix, ops = in_memory(halves.view(np.uint8), "BF16", 512), CpuBackend(2, "float32", None, False)
    weight = ops.matrix(matrix)
    ops.finish_loading(Origin("", [str(tiny_share)], "", lambda: None))
    ops.close()
    outlier_bytes = 12 * compact.count_outliers(halves.view(np.uint8)) if bits == 12 else 0
    assert weight.layout.format == f"BF{bits}" and weight.layout.total_bytes + outlier_bytes <= halves.nbytes


@pytest.mark.parametrize(("quantize", "peer"), [("int8", "Q8_0"), ("int4", "Q4_0")])
def test_rounding_at_load_loses_less_than_the_plain_format_of_that_width(quantize, peer):
    from gguf.quants import dequantize
    from gguf.quants import quantize as round_plainly

    values = random_matrix("F32", 128, 576).floats()
    values[:4], values[4:8, :64] = 0, 0.5
    x = exact_in_int8(100, 576)
    (ours,) = products(in_memory(values.view(np.uint8), "F32", 576), x, [100], quantize)
    plain = dequantize(round_plainly(values, GGMLQuantizationType[peer]), GGMLQuantizationType[peer])
    assert np.square(ours - x @ values.T).mean() < 0.9 * np.square(x @ (plain - values).T).mean()


def fingerprint_of_results(folder):
    from warmstate import Engine

    results = [
        next(products(random_matrix(dtype, 70, 256), exact_in_int8(9, 256), [9])).tobytes()
        for dtype in ("F16", "Q8_0", "Q6_K", "Q2_K", "IQ4_XS", "MXFP4", "IQ2_S", "Q1_0", "F8_E4M3_32")
    ]
    for dtype in ("Q5_0", "Q6_K", "MXFP4"):
        results += [each.tobytes() for each in products(*largest_codes_and_inputs(dtype), [100, 4, 1])]
    with Engine(folder, cache_memory="16MiB", quantize="int4") as engine:
        results.append(
            repr(
                engine.generate(list(range(100, 200)), max_tokens=3, temperature=0, logprobs=5).logprobs
            ).encode()
        )
    results.append(attended("cpu", *heads_of(112))[0].tobytes())
    return hashlib.sha256(b"".join(results)).hexdigest()


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for other x86 processors")
@pytest.mark.parametrize(
    ("processor", "features"), [("haswell", "+avx2,+fma,+f16c"), ("x86-64", "+avx,+fma")]
)
def test_narrower_vectors_give_the_same_bits(model, processor, features):
    code = f"from tests.backends.test_kernels import *; print(fingerprint_of_results({str(model('tiny'))!r}))"
    environment = {**os.environ, "NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.stdout.strip() == fingerprint_of_results(model("tiny")), result.stderr


class Inner(NamedTuple):
    small: np.int32
    flag: bool


class Arguments(NamedTuple):
    scale: float
    inner: Inner
    out: int


def report(args: Arguments, task: int, scratch: int) -> None:
    longs(args.out)[task] = np.int64(args.scale * args.inner.small) + 1000 * args.inner.flag


def test_a_kernel_reads_its_arguments_by_name_and_refuses_another_kernels():
    kernel, out = Compiler().kernel(report), np.zeros(2, np.int64)
    arguments = Arguments(scale=2.5, inner=Inner(small=-4, flag=True), out=out.ctypes.data)
    call = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)(kernel.address)
    call(pack(arguments), 1, 0)
    assert out.tolist() == [0, 990]
    with pytest.raises(TypeError, match="takes Arguments, not Inner"):
        Stages().add(kernel, 1, arguments.inner)


@pytest.mark.parametrize(("experts", "top_k"), [(256, 8), (512, 10), (72, 4), (64, 6), (4, 4)])
def test_the_best_experts_are_chosen_and_the_lower_number_wins_a_tie(experts, top_k):
    generator = np.random.default_rng(experts)
    scores = generator.normal(size=(40, experts)).astype(np.float32)
    scores[10:20] = scores[10:20].round()
    scores[20] = 0
    scores[21].sort()
    damaged = scores[30:]
    damaged[generator.random(damaged.shape) < np.linspace(0.05, 1, 10)[:, None]] = np.nan
    chosen, weights = np.full((40, top_k), -1), np.zeros((40, top_k), np.float32)
    rows = Buffer(scores.ctypes.data, 40, experts, experts)
    arguments = ChooseArgs(rows, experts, top_k, True, chosen.ctypes.data, weights.ctypes.data)
    kernel = Compiler().kernel(choose)
    call = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)(kernel.address)
    for task in range(40):
        call(pack(arguments), task, 0)
    assert np.array_equal(chosen[:30], np.argsort(-scores[:30], kind="stable")[:, :top_k])
    assert all(len(set(row) & set(range(experts))) == top_k for row in chosen)


def test_a_change_in_any_subfolder_outdates_the_compiled_kernels(tmp_path):
    (tmp_path / "ops").mkdir()
    digests = set()
    for text in ("a = 1", "a = 2"):
        (tmp_path / "ops/helper.py").write_text(text)
        digests.add(source_digest(tmp_path))
    assert len(digests) == 2
