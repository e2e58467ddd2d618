"""DINO (Caron et al., 2021): match a teacher's centred, sharpened scores for a set of prototypes.

The teacher's temperature is constant, and the head has BatchNorm and ReLU.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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
from toolkit_self_supervised.memory import RunningMean
from toolkit_self_supervised.task import SelfSupervisedTask


class Prototypes(nn.Linear):
    """The cosines between an embedding and each row of the weight."""

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(F.normalize(input, dim=-1), F.normalize(self.weight)).float()


@full_precision
def cross_entropy(student: Tensor, teacher: Tensor) -> Tensor:
    """The loss of the logits `student` (V, N, K) for the logits `teacher` (W, N, K)."""
    products = torch.einsum("vnk,wnk->vwn", student.log_softmax(2), teacher.softmax(2))
    return mean_over_pairs(-products)


@TASK_REGISTRY.register(name="dino")
class Dino(SelfSupervisedTask):
    """`momentum` rises to 1. `hidden` and `dim` are the widths of the projector's layers."""

    def __init__(
        self,
        cfg: CfgNode,
        info: Mapping[str, Any],
        temperature: float = 0.1,
        teacher_temperature: float = 0.04,
        prototypes: int = 1024,
        momentum: float = 0.99,
        center_momentum: float = 0.9,
        hidden: int = 512,
        dim: int = 128,
    ) -> None:
        super().__init__(cfg, info)
        require_positive(temperature=temperature, teacher_temperature=teacher_temperature)
        require_positive(prototypes=prototypes)
        self.temperature, self.teacher_temperature = temperature, teacher_temperature
        self.projector = Mlp(self.width, hidden, hidden, dim)
        self.prototypes = Prototypes(dim, prototypes, bias=False)
        student = self.model, self.projector, self.prototypes
        self.teacher = MomentumCopy(*student, momentum=momentum, final_momentum=1)
        self.center = RunningMean(prototypes, center_momentum)

    def objective(self, embeddings: Tensor, large_views: list[Tensor]) -> Tensor:
        scores = over_views(self.teacher, large_views)
        self.center.offer(self.rows, scores.mean(0))
        targets = (scores - self.center.value) / self.teacher_temperature
        return cross_entropy(self.prototypes(embeddings) / self.temperature, targets)
