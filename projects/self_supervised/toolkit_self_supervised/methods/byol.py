"""BYOL (Grill et al., 2020): predict a teacher's embedding of another view, with no negatives."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.config import CfgNode
from toolkit.modeling import MomentumCopy
from toolkit.tasks import TASK_REGISTRY
from toolkit_self_supervised.layers import Mlp, full_precision, mean_over_pairs, over_views
from toolkit_self_supervised.task import SelfSupervisedTask


@full_precision
def squared_distance(predictions: Tensor, targets: Tensor) -> Tensor:
    """The loss of `predictions` (V, N, D) for `targets` (W, N, D), both taken at unit length."""
    predictions, targets = F.normalize(predictions, dim=2), F.normalize(targets, dim=2)
    return mean_over_pairs(2 - 2 * torch.einsum("vnd,wnd->vwn", predictions, targets))


@TASK_REGISTRY.register(name="byol")
class Byol(SelfSupervisedTask):
    """`momentum` rises to 1. `hidden` and `dim` are the projector's and the predictor's widths."""

    def __init__(
        self,
        cfg: CfgNode,
        info: Mapping[str, Any],
        momentum: float = 0.99,
        hidden: int = 512,
        dim: int = 128,
    ) -> None:
        super().__init__(cfg, info)
        self.projector = Mlp(self.width, hidden, dim, standardize=True)
        self.predictor = Mlp(dim, hidden, dim)
        self.teacher = MomentumCopy(self.model, self.projector, momentum=momentum, final_momentum=1)

    def objective(self, embeddings: Tensor, large_views: list[Tensor]) -> Tensor:
        return squared_distance(self.predictor(embeddings), over_views(self.teacher, large_views))
