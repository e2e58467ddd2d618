"""Cross-entropy losses that give more weight to samples whose neighbours misclassify them."""

import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.config import NonNegative
from toolkit.modeling import LOSS_REGISTRY
from toolkit.utils import UserError

MAX_SURPRISE = 100.0


class KnnWeightedLoss(nn.Module):
    """The base class of losses that weight each sample's cross-entropy by its neighbours' vote.

    A subclass implements `weights`.
    """

    def forward(self, outputs: Tensor, targets: Tensor, support: Tensor | None = None) -> Tensor:
        """Return the mean of the weighted cross-entropies, as a scalar.

        Args:
            outputs: The logits (N, classes).
            targets: The class indices (N,).
            support: The probability (N,) that each sample's neighbours, excluding the sample
                itself, give to its true class. The `knn` task passes it.

        Raises:
            UserError: If `support` is missing, which means that the task is not `knn`.
        """
        if support is None:
            raise UserError("This LOSS needs the vote of a feature bank. Set TASK.NAME knn.")
        losses = F.cross_entropy(outputs.float(), targets, reduction="none")
        # Rounding can push a sum of softmax weights above 1. The focal weight would then be a
        # fractional power of a negative number, which is NaN.
        return (losses * self.weights(support.detach().clamp(0, 1))).mean()

    def count(self, targets: Tensor) -> int:
        """Return the denominator of the mean, with which a split batch stays exact."""
        return len(targets)

    def weights(self, support: Tensor) -> Tensor:
        """Return each sample's weight (N,), given its `support` (N,) between 0 and 1."""
        raise NotImplementedError


@LOSS_REGISTRY.register("knn_reg")
class KnnRegularized(KnnWeightedLoss):
    """Cross-entropy times 1 + alpha · min(−ln p, 100), where p is the kNN's vote for the label.

    Args:
        alpha: The strength of the weighting. 0 gives plain cross-entropy.
    """

    def __init__(self, alpha: NonNegative = 0.01) -> None:
        super().__init__()
        self.alpha = alpha

    def weights(self, support: Tensor) -> Tensor:
        """Return 1 + alpha · min(−ln `support`, 100), of shape (N,)."""
        return 1 + self.alpha * (-support.log()).clamp(max=MAX_SURPRISE)


@LOSS_REGISTRY.register("knn_focal")
class KnnFocal(KnnWeightedLoss):
    """Cross-entropy times (1 − p) ** gamma, where p is the kNN's vote for the label.

    Args:
        gamma: The exponent. 0 gives plain cross-entropy.
    """

    def __init__(self, gamma: NonNegative = 2.0) -> None:
        super().__init__()
        self.gamma = gamma

    def weights(self, support: Tensor) -> Tensor:
        """Return (1 − `support`) ** gamma, of shape (N,)."""
        return (1 - support) ** self.gamma
