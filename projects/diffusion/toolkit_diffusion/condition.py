"""The inputs that a network gets besides the noisy image and its noise level."""

from dataclasses import dataclass, replace

from torch import Tensor


@dataclass(frozen=True)
class Condition:
    """The conditions of a batch of B samples. A condition that is None takes its null value.

    Attributes:
        labels: Class indices (B,). The null value is -1, which means "no class".
        image: An image (B, C, H, W) that is concatenated to the input's channels. The null value is
            zeros.
        tokens: Tokens (B, L, width) for cross-attention. The null value is no tokens at all.
        padding: A mask (B, L) that is true or 1 where a token is padding.
        augmentation: A description (B, 9) of how the image was augmented. Zeros mean no change.
    """

    labels: Tensor | None = None
    image: Tensor | None = None
    tokens: Tensor | None = None
    padding: Tensor | None = None
    augmentation: Tensor | None = None

    @property
    def can_guide(self) -> bool:
        """Whether there are labels, an image or tokens, without which guidance has no effect."""
        return any(part is not None for part in (self.labels, self.image, self.tokens))

    def dropped(self, where: Tensor) -> "Condition":
        """Return a copy that has the null condition in the rows where the mask `where` (B,) is set.

        `augmentation` is kept, because it describes the target image, which has not changed.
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


NO_CONDITION = Condition()
