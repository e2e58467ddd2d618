"""What a network is told besides the noisy image and its noise level."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Condition:
    """The conditions of a batch of B samples. Whatever is left out takes its null value.

    Attributes:
        labels: (B,) class indices; -1 means "no class".
        image: (B, C, H, W), joined to the input along the channels; null is zeros.
        tokens: (B, L, width), read by cross-attention; null is "nothing to attend to".
        padding: (B, L), true or 1 where a token is padding.
        augmentation: (B, 9), how the image was augmented; zeros mean "not at all".
    """

    labels: Tensor | None = None
    image: Tensor | None = None
    tokens: Tensor | None = None
    padding: Tensor | None = None
    augmentation: Tensor | None = None

    @property
    def can_guide(self) -> bool:
        """Whether this differs from the null condition, so that guidance has a direction."""
        return any(part is not None for part in (self.labels, self.image, self.tokens))

    def dropped(self, where: Tensor) -> "Condition":
        """Return a copy with the null condition in the rows that the (B,) mask marks.

        The augmentation stays: it describes the target, so it is true whatever was asked for.
        """
        changes = {}
        if self.labels is not None:
            changes["labels"] = self.labels.masked_fill(where, -1)
        if self.image is not None:
            changes["image"] = self.image.masked_fill(where[:, None, None, None], 0)
        if self.tokens is not None:
            hidden = where[:, None].expand(self.tokens.shape[:2])
            changes["padding"] = hidden if self.padding is None else hidden | self.padding.bool()
        return replace(self, **changes)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Condition":
        """Return a copy with `function` applied to each tensor that is present."""
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        return Condition(**{name: function(p) for name, p in parts.items() if p is not None})

    def to(self, device: torch.device) -> "Condition":
        return self.map(lambda part: part.to(device))


NO_CONDITION = Condition()
