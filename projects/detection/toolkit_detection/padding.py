"""Padding all images of a step to one size, however the step is split."""

import itertools

from toolkit.engine import HookBase
from toolkit.utils import comm


class SharedPadding(HookBase):
    """Adds to each target a `padded_size` (H, W) that fits every image of the step, on all ranks.

    A detector treats padding as more background, so its loss depends on the amount of padding. If
    each chunk were padded to its own largest image, the gradient would change with the number of
    processes.
    """

    def before_step(self) -> None:
        batches = [chunk.batch for chunk in self.trainer.chunks]
        own = [image.shape[1:] for images, _ in batches for image in images]
        heights, widths = zip(*itertools.chain(*comm.all_gather(own)), strict=True)
        for _, targets in batches:
            for target in targets:
                target["padded_size"] = max(heights), max(widths)
