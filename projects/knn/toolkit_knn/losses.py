"""Cross-entropy that weighs most the samples whose neighbours get them wrong."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.modeling import LOSS_REGISTRY
from toolkit.utils import UserError

MAX_SURPRISE = 100.0


class KnnWeightedLoss(nn.Module):
    """The mean of each sample's cross-entropy times `weights`, which a subclass writes.

    The `knn` task passes `support` (N,): the probability that each sample's neighbours, without
    the sample itself, give to its true class.
    """

    def forward(self, outputs: Tensor, targets: Tensor, support: Tensor | None = None) -> Tensor:
        if support is None:
            raise UserError("This LOSS needs the vote of a feature bank. Set TASK.NAME knn.")
        losses = F.cross_entropy(outputs.float(), targets, reduction="none")
        # A sum of softmax weights can exceed 1 by rounding, and a negative base has no root.
        return (losses * self.weights(support.detach().clamp(0, 1))).mean()

    def weights(self, support: Tensor) -> Tensor:
        raise NotImplementedError


@LOSS_REGISTRY.register(name="knn_reg")
class KnnRegularized(KnnWeightedLoss):
    """Cross-entropy times 1 + alpha · min(−ln p, 100), where p is the kNN's vote for the label."""

    def __init__(self, alpha: float = 0.01) -> None:
        super().__init__()
        self.alpha = _not_negative("alpha", alpha)

    def weights(self, support: Tensor) -> Tensor:
        return 1 + self.alpha * (-support.log()).clamp(max=MAX_SURPRISE)


@LOSS_REGISTRY.register(name="knn_focal")
class KnnFocal(KnnWeightedLoss):
    """Cross-entropy times (1 − p) ** gamma, where p is the kNN's vote for the label."""

    def __init__(self, gamma: float = 2.0) -> None:
        super().__init__()
        self.gamma = _not_negative("gamma", gamma)

    def weights(self, support: Tensor) -> Tensor:
        return (1 - support) ** self.gamma


def _not_negative(name: str, value: float) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be 0 or more, not {value}")
    return value
