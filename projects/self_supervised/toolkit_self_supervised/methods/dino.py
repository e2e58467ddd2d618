"""DINO (Caron et al., 2021): match a teacher's centred, sharpened scores for a set of prototypes.

Unlike in the paper, the teacher's temperature is constant, and the head has BatchNorm and ReLU.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.config import CfgNode, Count, Positive
from toolkit.modeling import MomentumCopy
from toolkit.tasks import TASK_REGISTRY
from toolkit.utils import Info
from toolkit_self_supervised.layers import Mlp, full_precision, mean_over_pairs, over_views
from toolkit_self_supervised.memory import RunningMean
from toolkit_self_supervised.task import SelfSupervisedTask


class Prototypes(nn.Linear):
    """Computes the cosine similarity between an embedding and each row of the weight matrix."""

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(F.normalize(input, dim=-1), F.normalize(self.weight)).float()


@full_precision
def cross_entropy(student: Tensor, teacher: Tensor) -> Tensor:
    """The cross-entropy of the logits `student` (V, N, K) against `teacher` (W, N, K)."""
    products = torch.einsum("vnk,wnk->vwn", student.log_softmax(2), teacher.softmax(2))
    return mean_over_pairs(-products)


@TASK_REGISTRY.register("dino")
class Dino(SelfSupervisedTask):
    """DINO: learns to match a teacher's distribution over prototypes for another view.

    Args:
        cfg: the run's config.
        info: the facts about the training data that `describe` returned.
        temperature: divides the student's cosine similarities to the prototypes.
        teacher_temperature: divides the teacher's similarities, after they have been centred. A
            lower value gives sharper targets.
        prototypes: the number of prototypes.
        momentum: the fraction of its weights that the teacher keeps in each step, at the start. It
            rises to 1 along half a cosine.
        center_momentum: the momentum of the running mean that is subtracted from the teacher's
            similarities.
        hidden: the width of the projector's two hidden layers.
        dim: the width of the embeddings that the projector puts out.

    Raises:
        ValueError: if a width is below 1, or a momentum is not from 0 to 1.
    """

    def __init__(
        self,
        cfg: CfgNode,
        info: Info,
        temperature: Positive = 0.1,
        teacher_temperature: Positive = 0.04,
        prototypes: Count = 1024,
        momentum: float = 0.99,
        center_momentum: float = 0.9,
        hidden: int = 512,
        dim: int = 128,
    ) -> None:
        super().__init__(cfg, info)
        self.temperature = temperature
        self.teacher_temperature = teacher_temperature
        self.projector = Mlp(self.width, hidden, hidden, dim)
        self.prototypes = Prototypes(dim, prototypes, bias=False)
        self.teacher = MomentumCopy(
            self.model, self.projector, self.prototypes, momentum=momentum, final_momentum=1
        )
        self.center = RunningMean(prototypes, center_momentum)

    def objective(self, embeddings: Tensor, large_views: list[Tensor]) -> Tensor:
        scores = over_views(self.teacher, large_views)
        self.center.offer(self.rows, scores.mean(0))
        targets = (scores - self.center.value) / self.teacher_temperature
        return cross_entropy(self.prototypes(embeddings) / self.temperature, targets)
