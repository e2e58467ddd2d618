"""BYOL (Grill et al., 2020): predict a teacher's embedding of another view, with no negatives."""

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.config import CfgNode
from toolkit.modeling import MomentumCopy
from toolkit.tasks import TASK_REGISTRY
from toolkit.utils import Info
from toolkit_self_supervised.layers import Mlp, full_precision, mean_over_pairs, over_views
from toolkit_self_supervised.task import SelfSupervisedTask


@full_precision
def squared_distance(predictions: Tensor, targets: Tensor) -> Tensor:
    """The mean squared distance of normalised `predictions` (V, N, D) and `targets` (W, N, D)."""
    predictions = F.normalize(predictions, dim=2)
    targets = F.normalize(targets, dim=2)
    return mean_over_pairs(2 - 2 * torch.einsum("vnd,wnd->vwn", predictions, targets))


@TASK_REGISTRY.register("byol")
class Byol(SelfSupervisedTask):
    """BYOL: learns to predict a teacher's embedding of another view of the same image.

    Args:
        cfg: the run's config.
        info: the facts about the training data that `describe` returned.
        momentum: the fraction of its weights that the teacher keeps in each step, at the start. It
            rises to 1 along half a cosine.
        hidden: the width of the hidden layer of the projector and of the predictor.
        dim: the width of the embeddings that the projector and the predictor put out.

    Raises:
        ValueError: if a width is below 1, or `momentum` is not from 0 to 1.
    """

    def __init__(
        self, cfg: CfgNode, info: Info, momentum: float = 0.99, hidden: int = 512, dim: int = 128
    ) -> None:
        super().__init__(cfg, info)
        self.projector = Mlp(self.width, hidden, dim, standardize=True)
        self.predictor = Mlp(dim, hidden, dim)
        self.teacher = MomentumCopy(self.model, self.projector, momentum=momentum, final_momentum=1)

    def objective(self, embeddings: Tensor, large_views: list[Tensor]) -> Tensor:
        return squared_distance(self.predictor(embeddings), over_views(self.teacher, large_views))
