"""The product of two tiles, added to a third. On a GPU no entry depends on its place in the tile."""

import triton
import triton.language as tl


@triton.jit
def _on_a_gpu(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, total, input_precision="ieee")


def _interpreted(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """NumPy's BLAS sums some rows in another order than others. From float64, that is rounded away."""
    a, b = (each.to(tl.float32).to(tl.float64) for each in (a, b))
    return total + tl.dot(a, b, input_precision="ieee", out_dtype=tl.float64).to(tl.float32)


dot = _interpreted if triton.knobs.runtime.interpret else _on_a_gpu
