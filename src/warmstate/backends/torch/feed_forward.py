"""Runs MLPs and mixtures of experts in torch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from warmstate.backends.activation import Activation
from warmstate.backends.ops import Experts, Mlp


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(x.to(weight.dtype), weight).float()


def activate(activation: Activation, x: Tensor) -> Tensor:
    match activation.kind:
        case "identity":
            return x
        case "sigmoid":
            return x.sigmoid()
        case "silu":
            return functional.silu(x)
        case "gelu":
            return functional.gelu(x, approximate="tanh")
        case "relu2":
            return x.relu().square()
    capped = x.clamp(max=activation.limit)
    return capped * (activation.sharpness * capped).sigmoid()


def gated(activation: Activation, gate: Tensor, x: Tensor) -> Tensor:
    if activation.kind == "clamped":
        x = x.clamp(-activation.limit, activation.limit) + 1
    return activate(activation, gate) * x


def run_mlp(x: Tensor, mlp: Mlp, expert: int = 0, biases: Sequence[Tensor] | None = None) -> Tensor:
    def project(x: Tensor, weight: Tensor, number: int) -> Tensor:
        out = linear(x, weight[expert])
        return out + biases[number][expert] if biases else out

    gate = project(x, mlp.gate, 0)
    if mlp.up is None:
        return project(activate(mlp.activation, gate), mlp.down, 2)
    return project(gated(mlp.activation, gate, project(x, mlp.up, 1)), mlp.down, 2)


def add_experts(total: Tensor, x: Tensor, routed_by: Tensor, experts: Experts, scale: float) -> None:
    weights, chosen = _choose(routed_by, experts)
    choices_by_expert = chosen.flatten().argsort().split(chosen.flatten().bincount().tolist())
    for expert, choices in enumerate(choices_by_expert):
        if len(choices):
            rows = choices // experts.top_k
            out = run_mlp(x[rows], experts.routed, expert, experts.biases)
            total.index_add_(0, rows, out * weights.flatten()[choices, None], alpha=scale)
    if experts.shared is not None:
        out = run_mlp(routed_by, experts.shared)
        if experts.shared_gate is not None:
            out = out * linear(routed_by, experts.shared_gate[0]).sigmoid()
        total.add_(out, alpha=scale)


def _choose(x: Tensor, experts: Experts) -> tuple[Tensor, Tensor]:
    scores = linear(x, experts.router[0])
    if experts.router_bias is not None:
        scores = scores + experts.router_bias
    if experts.choice_bias is None:
        weights, chosen = scores.softmax(dim=1).topk(experts.top_k, dim=1)
    else:
        chosen = (scores.sigmoid() + experts.choice_bias).topk(experts.top_k, dim=1).indices
        weights = torch.gather(scores, 1, chosen).sigmoid()
    if experts.normalise:
        weights = weights / (weights.sum(dim=1, keepdim=True) + experts.sum_offset)
    return weights if experts.scales is None else weights * experts.scales[chosen], chosen
