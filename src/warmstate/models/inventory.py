"""Lists a model's matrices without loading them, which also checks every tensor's name and shape."""

import logging
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, cast

from warmstate.backends.cpu.weights.formats import WIDENED
from warmstate.backends.cpu.weights.layout import plan_matrix
from warmstate.backends.matrix import Floats, Matrix, row_bytes
from warmstate.backends.ops import Ops, Role
from warmstate.errors import ModelError
from warmstate.models.decoder import Decoder
from warmstate.models.formats.tensors import Tensors
from warmstate.models.layers.bert import Bert
from warmstate.models.layers.mtp_head import FIRST_TENSOR, MtpHead
from warmstate.models.model import Encoder, Model

log = logging.getLogger("warmstate")


@dataclass(frozen=True)
class WeightSizes:
    values: int  # The count includes the embedding.
    packed_bytes: dict[str | None, int]  # The CPU backend needs so much for each choice of `quantize`.
    widened_types: list[str]
    widening_bytes: int  # Widening those types adds so many bytes.


@dataclass
class Inventory:
    """Takes a backend's place while a model loads, and only notes the matrices."""

    matrices: list[tuple[Matrix, Role, int]] = field(default_factory=list)
    values: int = 0

    def matrix(self, source: Matrix, role: Role = "body", experts: int = 1) -> None:
        self.matrices.append((source, role, experts))
        self.table(source)

    def table(self, source: Matrix) -> None:
        self.values += source.rows * source.columns

    def vector(self, values: Floats) -> None:
        pass

    def packed_bytes(self, quantize: str | None) -> int:
        return sum(plan_matrix(*each, quantize).total_bytes for each in self.matrices)


def has_mtp_head(model: Model) -> bool:
    """Returns whether there is a usable MTP head. An unusable one is no reason to refuse its model."""
    if FIRST_TENSOR not in model.places:
        return False
    with closing(Tensors(model.places)) as tensors:
        try:
            MtpHead(model, tensors, cast(Ops, Inventory()))
        except ModelError as error:
            log.info("the model's MTP head is left out: %s", error)
            return False
    return True


def weight_sizes(model: Model | Encoder, mtp_head: bool = False) -> WeightSizes:
    inventory = Inventory()
    with closing(Tensors(model.places)) as tensors:
        if isinstance(model, Encoder):
            Bert(model.config, tensors, cast(Any, inventory))
        else:
            Decoder(model, tensors, cast(Ops, inventory))
            if mtp_head:
                MtpHead(model, tensors, cast(Ops, inventory))
        packed = {how: inventory.packed_bytes(how) for how in (None, "int8", "int4")}
        widened = [plan_matrix(*each, None) for each in inventory.matrices if each[0].dtype in WIDENED]
    stored = sum(each.source.rows * row_bytes(each.source.dtype, each.source.columns) for each in widened)
    types = sorted({each.source.dtype for each in widened})
    return WeightSizes(inventory.values, packed, types, sum(each.total_bytes for each in widened) - stored)
