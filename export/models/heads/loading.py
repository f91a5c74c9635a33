"""Construction of a head from its `state_dict`."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from export.models.heads.base import SideHead
from export.models.heads.l2 import L2Head
from export.models.heads.mxpool import MxpoolHead
from export.models.recipe import Pooling

HEAD_TYPES: dict[Pooling, type[SideHead]] = {"l2": L2Head, "mxpool": MxpoolHead}


def load_head(pooling: Pooling, state: Mapping[str, Tensor]) -> SideHead:
    """Create a head that holds the tensors of `state`, on their device."""
    class_count, prototype_count = state["sheet"].shape
    head = HEAD_TYPES[pooling](state["expansion"].shape[1], prototype_count, class_count)
    head.generator = nn.Parameter(torch.empty_like(state["generator"]))
    head.load_state_dict(state, assign=True)
    return head
