"""Hyper-connections: the residual is several streams, and each block reads a gated mean of them."""

from dataclasses import dataclass

from warmstate.backends.ops import StreamMix, Tensor, Vector
from warmstate.models.layers.layer import Forward, Loader, Residual


@dataclass(frozen=True, eq=False)
class HyperConnection:
    loader: Loader
    norm: Vector
    mix: StreamMix

    def read(self, total: Tensor) -> tuple[Tensor, Tensor]:
        """As `Ops.mix_streams`."""
        ops = self.loader.ops
        return ops.mix_streams(ops.rms_norm(total, self.norm, self.loader.eps, self.loader.hidden), self.mix)

    def around(self, forward: Forward, mixes: bool) -> Residual:
        def add_to(total: Tensor) -> None:
            x, shares = self.read(total)
            out = self.loader.ops.zeros(x)
            forward(out, x)
            self.loader.ops.inject(total, out, shares)

        return Residual(add_to, mixes)


def load_connection(
    loader: Loader, name: str, streams: int, rank: int, writes: bool = True
) -> HyperConnection:
    ops, width = loader.ops, streams * loader.hidden
    sizes = {f"{name}.input_mix_weight_down.weight": rank}
    if writes:
        sizes[f"{name}.block_inject_weight.weight"] = streams
    down, *inject = loader.parts(f"{name}.down_inject.weight", sizes, width)
    mix = StreamMix(
        streams=streams,
        down=ops.matrix(down),
        up=loader.linear(f"{name}.input_mix_weight_up", width, rank),
        inject=ops.vector(inject[0].floats()) if writes else None,
    )
    return HyperConnection(loader, loader.norm(f"{name}.hc_norm", width), mix)
