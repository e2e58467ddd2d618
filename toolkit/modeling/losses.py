"""Losses. Each is called with `(outputs, targets)` and returns a mean.

Logits are (N, K), or (N, K, ...) for dense prediction. Targets are class indices, shaped like the
logits without K, or class probabilities, shaped like the logits; a one-hot row gives the same loss
as its index.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.modeling.registry import LOSS_REGISTRY

ClassWeights = Sequence[float] | Literal["balanced"] | None


class _ClassLoss(nn.Module):
    """A mean in which each target counts for its class's weight, and an ignored one for nothing."""

    weight: Tensor | None

    def __init__(
        self,
        weight: ClassWeights,
        ignore_index: int,
        num_classes: int | None,
        class_counts: Sequence[int] | None,
    ) -> None:
        super().__init__()
        self.ignore_index = ignore_index
        weights = _class_weights(weight, num_classes, class_counts)
        self.register_buffer("weight", weights, persistent=False)

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        total = self.total(_at_least_float32(outputs), targets)
        return _divide(total, self.count(targets))

    def total(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The weighted sum of the targets' losses."""
        raise NotImplementedError

    def count(self, targets: Tensor) -> Tensor:
        """The mean's denominator, by which chunks of a batch are weighted against each other."""
        return self.target_weights(targets).sum()

    def target_weights(self, targets: Tensor) -> Tensor:
        """How much each target counts: (N,), or (N, ...) for dense targets."""
        if targets.is_floating_point():
            return (targets if self.weight is None else self._weigh(targets)).sum(1)
        kept = targets != self.ignore_index
        return kept if self.weight is None else self.weight[targets.long() * kept] * kept

    def _weigh(self, per_class: Tensor) -> Tensor:
        if self.weight is None:
            return per_class
        return per_class * self.weight.view(-1, *[1] * (per_class.ndim - 2))


@LOSS_REGISTRY.register(name="cross_entropy")
class CrossEntropy(_ClassLoss):
    """Cross-entropy, with label smoothing and class weights.

    Args:
        label_smoothing: the share of each target that is spread evenly over all classes.
        weight: one weight per class, or "balanced" for the inverse of each class's frequency.
        ignore_index: a label that adds nothing to the loss, such as 255 in a segmentation mask.
        class_counts: the training samples of each class; the task fills it in.
    """

    def __init__(
        self,
        label_smoothing: float = 0.0,
        weight: ClassWeights = None,
        ignore_index: int = -100,
        num_classes: int | None = None,
        class_counts: Sequence[int] | None = None,
    ) -> None:
        super().__init__(weight, ignore_index, num_classes, class_counts)
        if not 0 <= label_smoothing < 1:
            raise ValueError(f"label_smoothing must be from 0 to below 1, not {label_smoothing}")
        self.label_smoothing = label_smoothing

    def total(self, logits: Tensor, targets: Tensor) -> Tensor:
        soft = targets.is_floating_point()
        return F.cross_entropy(
            logits,
            targets.to(logits.dtype if soft else torch.long),
            None if self.weight is None else self.weight.to(logits.dtype),
            ignore_index=-100 if soft else self.ignore_index,
            # For dense targets, CUDA has no deterministic kernel that also sums.
            reduction="sum" if logits.ndim == 2 else "none",
            label_smoothing=self.label_smoothing,
        ).sum()


@LOSS_REGISTRY.register(name="focal")
class Focal(CrossEntropy):
    """Focal loss (Lin et al., 2017): each class's -log p is scaled by (1 - p) ** `gamma`.

    The other arguments are those of `cross_entropy`, which this equals when `gamma` is 0.
    """

    def __init__(
        self,
        gamma: float = 2.0,
        label_smoothing: float = 0.0,
        weight: ClassWeights = None,
        ignore_index: int = -100,
        num_classes: int | None = None,
        class_counts: Sequence[int] | None = None,
    ) -> None:
        super().__init__(label_smoothing, weight, ignore_index, num_classes, class_counts)
        if not 0 <= gamma < math.inf:
            raise ValueError(f"gamma must be 0 or more, not {gamma}")
        self.gamma = gamma

    def total(self, logits: Tensor, targets: Tensor) -> Tensor:
        log_p = logits.log_softmax(1)
        # For gamma < 1 the power's slope is infinite at 0, which a confident model reaches.
        miss = (-log_p.expm1()).clamp_min(torch.finfo(log_p.dtype).eps)
        losses = self._weigh(-(miss**self.gamma) * log_p)
        if targets.is_floating_point():
            kept, on_target = targets.sum(1), (losses * targets).sum(1)
        else:
            kept = targets != self.ignore_index
            on_target = losses.gather(1, (targets.long() * kept).unsqueeze(1)).squeeze(1) * kept
        smoothing = self.label_smoothing
        return ((1 - smoothing) * on_target + smoothing * losses.mean(1) * kept).sum()


@LOSS_REGISTRY.register(name="mse")
class MeanSquaredError(nn.Module):
    """Mean squared error. Class indices are compared as one-hot rows."""

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(*_same_shape(outputs, targets))


@LOSS_REGISTRY.register(name="l1")
class MeanAbsoluteError(nn.Module):
    """Mean absolute error. Class indices are compared as one-hot rows."""

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.l1_loss(*_same_shape(outputs, targets))


@LOSS_REGISTRY.register(name="binary_cross_entropy")
class BinaryCrossEntropy(nn.Module):
    """The mean cross-entropy of independent labels, from logits and targets of the same shape.

    Args:
        positive_weight: how much more a missed label counts than a false one.
    """

    def __init__(self, positive_weight: float = 1.0) -> None:
        super().__init__()
        if not 0 < positive_weight < math.inf:
            raise ValueError(f"positive_weight must be positive, not {positive_weight}")
        self.register_buffer("weight", torch.tensor(positive_weight), persistent=False)

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        weight: Any = self.weight
        return F.binary_cross_entropy_with_logits(*_same_shape(outputs, targets), pos_weight=weight)


def dual_cutout_loss(
    criterion: Callable[[Tensor, Tensor], Tensor],
    first: Tensor,
    second: Tensor,
    targets: Tensor,
    alpha: float,
) -> dict[str, Tensor]:
    """Dual-Cutout's two terms, to be added, for the logits of two views of each image.

    Both are means with `criterion`'s denominator, so `criterion.count` serves for their sum.
    """
    gaps = (_at_least_float32(first) - _at_least_float32(second)).square().mean(1)
    if isinstance(criterion, _ClassLoss):
        weights = criterion.target_weights(targets)
        gap = _divide((gaps * weights).sum(), weights.sum())
    else:
        gap = gaps.mean()
    return {
        "classification": (criterion(first, targets) + criterion(second, targets)) / 2,
        "consistency": alpha * gap,
    }


def _class_weights(
    weight: ClassWeights, num_classes: int | None, class_counts: Sequence[int] | None
) -> Tensor | None:
    if weight is None:
        return None
    if isinstance(weight, str):
        if weight != "balanced":
            raise ValueError(f"weight must be a list of numbers or 'balanced', not {weight!r}")
        if class_counts is None:
            raise ValueError(
                "weight 'balanced' needs class_counts, which this dataset does not provide. "
                "Give class_counts, or one weight per class"
            )
        mean_count = sum(class_counts) / len(class_counts)
        weight = [mean_count / max(count, 1) for count in class_counts]
    if num_classes is not None and len(weight) != num_classes:
        raise ValueError(f"weight has {len(weight)} entries, but there are {num_classes} classes")
    if not all(0 <= value < math.inf for value in weight) or not any(weight):
        raise ValueError(f"weight must hold numbers that are 0 or more, not all 0: {weight}")
    return torch.tensor(weight, dtype=torch.float32)


def _divide(total: Tensor, count: Tensor) -> Tensor:
    """`total / count`, but 0 for a chunk in which every target is ignored."""
    return total / torch.where(count > 0, count, 1)


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _same_shape(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Line the two up explicitly: broadcasting (N, 1) against (N,) would give a wrong number."""
    outputs = _at_least_float32(outputs)
    if outputs.ndim > 1 and targets.shape == outputs.shape[:1] + outputs.shape[2:]:
        if outputs.shape[1] == 1:
            targets = targets.unsqueeze(1)
        elif not targets.is_floating_point():
            targets = F.one_hot(targets.long(), outputs.shape[1]).movedim(-1, 1)
    elif outputs.ndim == 1 and targets.shape == (len(outputs), 1):
        targets = targets.squeeze(1)
    if targets.shape != outputs.shape:
        raise ValueError(
            f"outputs of shape {tuple(outputs.shape)} cannot be compared with targets of shape "
            f"{tuple(targets.shape)}"
        )
    return outputs, targets.to(outputs.dtype)
