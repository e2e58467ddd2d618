"""MoCo v2 (Chen et al., 2020): tell a teacher's key for an image from a queue of earlier keys.

As in MoCo v3, the loss is symmetric and the projector has BatchNorm. A key that shared its query's
batch statistics would stand out, so the paper shuffles keys over GPUs. Here they come in groups.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.config import CfgNode
from toolkit.modeling import MomentumCopy
from toolkit.tasks import TASK_REGISTRY
from toolkit_self_supervised.layers import (
    Mlp,
    full_precision,
    mean_over_pairs,
    over_views,
    require_positive,
)
from toolkit_self_supervised.memory import Queue
from toolkit_self_supervised.task import SelfSupervisedTask

KEY_GROUPS = 4


@full_precision
def info_nce(queries: Tensor, keys: Tensor, queue: Tensor, temperature: float) -> Tensor:
    """The loss of `queries` (V, N, D), with `keys` (W, N, D) and unit negatives `queue` (K, D)."""
    queries = F.normalize(queries, dim=2) / temperature
    positive = torch.einsum("vnd,wnd->vwn", queries, F.normalize(keys, dim=2))
    negative = (queries @ queue.T).logsumexp(2)
    return mean_over_pairs(F.softplus(negative[:, None] - positive))


@TASK_REGISTRY.register(name="moco")
class Moco(SelfSupervisedTask):
    """`hidden` and `dim` are the widths of the projector's layers."""

    def __init__(
        self,
        cfg: CfgNode,
        info: Mapping[str, Any],
        temperature: float = 0.2,
        queue_size: int = 4096,
        momentum: float = 0.99,
        hidden: int = 512,
        dim: int = 128,
    ) -> None:
        super().__init__(cfg, info)
        require_positive(temperature=temperature, queue_size=queue_size)
        self.temperature = temperature
        self.projector = Mlp(self.width, hidden, dim, standardize=True)
        self.teacher = MomentumCopy(self.model, self.projector, momentum=momentum)
        self.queue = Queue(queue_size, dim)

    def objective(self, embeddings: Tensor, large_views: list[Tensor]) -> Tensor:
        groups = zip(*(view.chunk(KEY_GROUPS) for view in large_views), strict=True)
        keys = torch.cat([over_views(self.teacher, group) for group in groups], dim=1)
        self.queue.offer(self.rows, keys[0])
        return info_nce(embeddings, keys, self.queue.value, self.temperature)
