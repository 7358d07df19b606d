"""Decides whether a backend can run a model. The CPU backend runs all, and the others list what they have.

A layer declares the ops that set it apart, by their names in `Ops`, with any variant in brackets. A new op
is on no list, so the other backends refuse its models without being edited.
"""

from collections.abc import Set
from typing import NamedTuple

from warmstate.backends.memory import MemoryKind, MemoryShape
from warmstate.errors import ModelError


class Support(NamedTuple):
    ops: Set[str]
    uniform_kinds: Set[MemoryKind]  # All the layers of such a kind must have one shape.


TRITON = Support(
    {"attention", "delta_rule", "mamba2", "add_mlp(silu)", "add_experts(silu)"},
    {MemoryKind.PAGED_KV, MemoryKind.RECURRENT_STATE},
)
TORCH = Support(
    {
        *TRITON.ops,
        *("attention(sinks)", "attention(window)", "pick_keys", "convolve"),
        *("add_mlp(gelu)", "add_mlp(relu2)", "mix_streams", "embed_ngrams", "gate_streams"),
        *("add_experts(gelu)", "add_experts(relu2)", "add_experts(clamped)", "add_experts(sigmoid routing)"),
    },
    {MemoryKind.PAGED_KV},
)
BACKENDS = {"torch": TORCH, "triton": TRITON}


def check_support(backend: str, ops: Set[str], memory: MemoryShape) -> None:
    if lack := _lack(BACKENDS[backend], ops, memory):
        others = [name for name, support in BACKENDS.items() if not _lack(support, ops, memory)]
        raise refusal(backend, lack, *others)


def refusal(backend: str, lack: str, *able_backends: str) -> ModelError:
    advice = " or ".join(f"--backend {name}" for name in (*able_backends, "cpu"))
    return ModelError(f"the {backend} backend lacks {lack}, which this model needs: use {advice}")


def _lack(support: Support, ops: Set[str], memory: MemoryShape) -> str | None:
    if missing := ops - support.ops:
        return f"the op {min(missing)}"
    for kind in sorted(support.uniform_kinds):
        if len(memory.of_kind(kind)) > 1:
            return f"{kind.name.lower().replace('_', ' ').replace('kv', 'KV')} in more than one shape"
    return None
