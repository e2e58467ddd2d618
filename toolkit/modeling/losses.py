"""The built-in losses. Each is called with `(outputs, targets)` and returns a scalar mean.

Logits are (N, K) for K classes, or (N, K, ...) for dense prediction. Targets are either class
indices, shaped like the logits without K, or class probabilities, shaped like the logits. A one-hot
row gives the same loss as its index.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.config import NonNegative, Positive

from .registry import LOSS_REGISTRY

ClassWeights = Sequence[float] | Literal["balanced"] | None


@LOSS_REGISTRY.register("cross_entropy")
class CrossEntropy(nn.Module):
    """Cross-entropy, with label smoothing and class weights.

    The loss is called with logits (N, K, ...) for K classes, and with either integer class indices
    (N, ...) or class probabilities (N, K, ...). It returns the mean over the targets, weighted by
    class, or 0 if every target is ignored.

    Args:
        label_smoothing: the fraction of each target that is spread evenly over all classes, from 0
            to below 1.
        weight: one weight per class, or "balanced" for the inverse of each class's frequency.
        ignore_index: a class index that adds nothing to the loss, such as 255 in a segmentation
            mask.
        num_classes: the number of classes, to check the length of `weight`. The task supplies it.
        class_counts: the number of training samples in each class, which "balanced" needs. The task
            supplies it if the dataset provides it.

    Raises:
        ValueError: if `label_smoothing` is out of range; if `weight` has the wrong length, has a
            negative entry or is all zeros; or if "balanced" is given without `class_counts`.
    """

    weight: Tensor | None

    def __init__(
        self,
        label_smoothing: float = 0.0,
        weight: ClassWeights = None,
        ignore_index: int = -100,
        num_classes: int | None = None,
        class_counts: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= label_smoothing < 1:
            raise ValueError(f"label_smoothing must be from 0 to below 1, not {label_smoothing}")
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        if isinstance(weight, str):
            if weight != "balanced":
                raise ValueError(f"weight must be a list of numbers or 'balanced', not {weight!r}")
            if class_counts is None:
                raise ValueError(
                    "weight 'balanced' needs class_counts, which this dataset does not provide. "
                    "Give class_counts, or one weight per class"
                )
            weight = [
                sum(class_counts) / len(class_counts) / max(count, 1) for count in class_counts
            ]
        if weight is not None:
            if num_classes not in (None, len(weight)):
                raise ValueError(
                    f"weight has {len(weight)} entries, but there are {num_classes} classes"
                )
            if not (any(weight) and all(0 <= value < math.inf for value in weight)):
                raise ValueError(
                    f"weight must hold numbers that are 0 or more, not all 0: {weight}"
                )
        self.register_buffer(
            "weight", None if weight is None else torch.tensor(weight).float(), persistent=False
        )

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        is_plain = type(self) is CrossEntropy and self.weight is None and not self.label_smoothing
        form = outputs.is_cpu, outputs.ndim, outputs.dtype, targets.dtype
        if is_plain and form == (True, 2, torch.float32, torch.long):
            # torch's own mean has the same bits in fewer operations, but is NaN without labels.
            loss = F.cross_entropy(outputs, targets, ignore_index=self.ignore_index)
            if not math.isnan(loss.item()):
                return loss
        return _divide(self.total(_at_least_float32(outputs), targets), self.count(targets))

    def count(self, targets: Tensor) -> Tensor:
        """Return the mean's denominator, which the trainer uses to weight the chunks of a batch."""
        return self.target_weights(targets).sum()

    def target_weights(self, targets: Tensor) -> Tensor:
        """Return each target's weight in the mean: that of its class, or 0 if it is ignored."""
        if targets.is_floating_point():
            return self._weigh(targets).sum(1)
        kept = targets != self.ignore_index
        return kept if self.weight is None else self.weight[targets.long() * kept] * kept

    def _weigh(self, per_class: Tensor) -> Tensor:
        if self.weight is None:
            return per_class
        return per_class * self.weight.view(-1, *[1] * (per_class.ndim - 2))

    def total(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the weighted sum of the targets' losses."""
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


@LOSS_REGISTRY.register("focal")
class Focal(CrossEntropy):
    """Focal loss (Lin et al., 2017): cross-entropy that gives easy examples less weight.

    Each class's -log p is multiplied by `(1 - p) ** gamma`. The shapes of the logits and the
    targets are those of `cross_entropy`.

    Args:
        gamma: the exponent, 0 or more. At 0 the loss equals `cross_entropy`.
        label_smoothing: the fraction of each target that is spread evenly over all classes, from 0
            to below 1.
        weight: one weight per class, or "balanced" for the inverse of each class's frequency.
        ignore_index: a class index that adds nothing to the loss, such as 255 in a segmentation
            mask.
        num_classes: the number of classes, to check the length of `weight`. The task supplies it.
        class_counts: the number of training samples in each class, which "balanced" needs. The task
            supplies it if the dataset provides it.

    Raises:
        ValueError: for the reasons that `cross_entropy` gives.
    """

    def __init__(
        self,
        gamma: NonNegative = 2.0,
        label_smoothing: float = 0.0,
        weight: ClassWeights = None,
        ignore_index: int = -100,
        num_classes: int | None = None,
        class_counts: Sequence[int] | None = None,
    ) -> None:
        super().__init__(label_smoothing, weight, ignore_index, num_classes, class_counts)
        self.gamma = gamma

    def total(self, logits: Tensor, targets: Tensor) -> Tensor:
        log_p = logits.log_softmax(1)
        # Keep 1 - p above 0. A confident model reaches 0, where the gradient of the power is
        # infinite for gamma < 1.
        miss = (-log_p.expm1()).clamp_min(torch.finfo(log_p.dtype).eps)
        losses = self._weigh(-(miss**self.gamma) * log_p)
        if targets.is_floating_point():
            kept = targets.sum(1)
            on_target = (losses * targets).sum(1)
        else:
            kept = targets != self.ignore_index
            on_target = losses.gather(1, (targets.long() * kept).unsqueeze(1)).squeeze(1) * kept
        smoothing = self.label_smoothing
        return ((1 - smoothing) * on_target + smoothing * losses.mean(1) * kept).sum()


@LOSS_REGISTRY.register("mse")
class MeanSquaredError(nn.Module):
    """Mean squared error.

    The loss is called with outputs and targets of the same shape, and returns the mean over all
    elements. Outputs (N, 1) also accept targets (N,), and the reverse. Outputs (N, K, ...) also
    accept integer class indices (N, ...), which are converted to one-hot rows. Any other pair of
    shapes raises `ValueError`.
    """

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(*_same_shape(outputs, targets))


@LOSS_REGISTRY.register("l1")
class MeanAbsoluteError(nn.Module):
    """Mean absolute error.

    The loss is called with outputs and targets of the same shape, and returns the mean over all
    elements. Outputs (N, 1) also accept targets (N,), and the reverse. Outputs (N, K, ...) also
    accept integer class indices (N, ...), which are converted to one-hot rows. Any other pair of
    shapes raises `ValueError`.
    """

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.l1_loss(*_same_shape(outputs, targets))


@LOSS_REGISTRY.register("binary_cross_entropy")
class BinaryCrossEntropy(nn.Module):
    """Binary cross-entropy from logits, for labels that are independent of each other.

    The loss is called with logits and with targets from 0 to 1, and returns the mean over all
    elements. It accepts the same shapes as `mse`.

    Args:
        positive_weight: the weight of a positive target, relative to a negative one.
    """

    def __init__(self, positive_weight: Positive = 1.0) -> None:
        super().__init__()
        self.weight = nn.Buffer(torch.tensor(positive_weight), persistent=False)

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(
            *_same_shape(outputs, targets), pos_weight=self.weight
        )


def dual_cutout_loss(
    criterion: Callable[[Tensor, Tensor], Tensor],
    first: Tensor,
    second: Tensor,
    targets: Tensor,
    alpha: float,
) -> dict[str, Tensor]:
    """Compute the two terms of the Dual-Cutout loss from the logits of two views of each image.

    With `cross_entropy` or `focal`, both terms are means with the same denominator, so
    `criterion.count` is also the denominator of their sum. With any other criterion, the
    consistency term is a plain mean.

    Args:
        criterion: the classification loss, called as `criterion(logits, targets)`.
        first: the logits of the first view, (N, K) or (N, K, ...).
        second: the logits of the second view, of the same shape.
        targets: the targets of the N images, in a form that `criterion` accepts.
        alpha: the weight of the consistency term.

    Returns:
        Two scalars to be added. `classification` is the mean of the two views' losses, and
        `consistency` is `alpha` times the mean squared difference between their logits.
    """
    gaps = (_at_least_float32(first) - _at_least_float32(second)).square().mean(1)
    if isinstance(criterion, CrossEntropy):
        weights = criterion.target_weights(targets)
        gap = _divide((gaps * weights).sum(), weights.sum())
    else:
        gap = gaps.mean()
    return {
        "classification": (criterion(first, targets) + criterion(second, targets)) / 2,
        "consistency": alpha * gap,
    }


def _divide(total: Tensor, count: Tensor) -> Tensor:
    """`total / count`, but 0 for a chunk in which every target is ignored."""
    return total / count.where(count > 0, 1)


def _at_least_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _same_shape(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Give both tensors one shape, since broadcasting (N, 1) against (N,) gives a wrong loss."""
    outputs = _at_least_float32(outputs)
    if outputs.squeeze().shape == targets.squeeze().shape:
        return outputs, targets.reshape_as(outputs).to(outputs)
    if targets.is_floating_point() or targets.shape != outputs.shape[:1] + outputs.shape[2:]:
        raise ValueError(
            f"outputs of shape {tuple(outputs.shape)} cannot be compared with targets of shape "
            f"{tuple(targets.shape)}"
        )
    return outputs, F.one_hot(targets.long(), outputs.shape[1]).movedim(-1, 1).to(outputs)
