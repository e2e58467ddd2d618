"""The base of the tasks whose model turns each image into one vector."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from toolkit.config import CfgNode
from toolkit.data.images.ops import in_layout
from toolkit.modeling import (
    LOSS_REGISTRY,
    MODEL_REGISTRY,
    evaluation_mode,
)
from toolkit.utils import UserError

from .image import ImageTask
from .layout import takes_channels_last


class ImageModelTask(ImageTask):
    """Builds `MODEL` with `info["num_classes"]` outputs, and chooses its memory layout."""

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        super().__init__(cfg, info)
        if min(self.spec.image_size) <= cfg.TEST.SHIFT:
            raise UserError(
                f"TEST.SHIFT is {cfg.TEST.SHIFT} pixels, but the images are only "
                f"{min(self.spec.image_size)} high or wide. Lower it; 1 is usual."
            )
        self.model = self.build(MODEL_REGISTRY, cfg.MODEL)
        self.criterion = self.build_criterion()
        self.channels_last = takes_channels_last(cfg, self.model, self._try_channels_last)
        if cfg.MODEL.CHANNELS_LAST is True and not cfg.DISTRIBUTED.FSDP:
            # A convolution follows the layout of its input whatever the layout of its weights.
            # Converting the weights saves a copy, but breaks any optimizer or hook that flattens
            # them with `view`, so it is done only on request.
            for weight in (p for p in self.model.parameters() if p.ndim == 4):
                weight.data = weight.data.contiguous(memory_format=torch.channels_last)

    def build_criterion(self) -> Any:
        """Build the loss that `LOSS` names. `__init__` stores it as `self.criterion`."""
        return self.build(LOSS_REGISTRY, self.cfg.LOSS)

    def _try_channels_last(self) -> None:
        images = torch.zeros(2, self.spec.in_channels, *self.spec.image_size)
        with evaluation_mode(self.model):
            self.model(in_layout(images, last=True))

    def laid_out(self, images: Tensor) -> Tensor:
        """Return `images` (N, C, H, W) in the memory layout that was chosen for the model."""
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        return images.contiguous(memory_format=layout)

    def shifted_views(self, images: Tensor) -> list[tuple[float, Tensor]]:
        """Return the weight and the images (N, C, H, W) of each view of `TEST.SHIFT`."""
        shift, (height, width) = self.cfg.TEST.SHIFT, images.shape[2:]
        if not shift:
            return [(1.0, images)]
        padded = functional.pad(images, (shift,) * 4, mode="reflect")
        moved = (padded[:, :, at : at + height, at : at + width] for at in (0, 2 * shift))
        return [(0.5, images), *((0.25, self.laid_out(view)) for view in moved)]

    def run_model(self, images: Tensor) -> Tensor:
        """Return the model's outputs (N, K). Raise UserError if they have another shape."""
        logits: Tensor = self.model(images)
        if isinstance(logits, Tensor) and logits.shape[1:] == (self.info["num_classes"],):
            return logits
        found = (
            f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
        )
        raise UserError(
            f"MODEL must return logits of shape (N, {self.info['num_classes']}), one for each "
            f"class or target, but returned {found}. Let it take the argument num_classes."
        )
