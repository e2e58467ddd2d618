"""One padded size for a whole step, however the step is split."""

from toolkit.engine import HookBase
from toolkit.utils import comm


class SharedPadding(HookBase):
    """Gives each target a `padded_size` (H, W) that holds every image of the step, on every rank.

    A detector's loss depends on the padding, where it finds more background. If each chunk were
    padded to its own largest image, the gradient would change with the number of processes.
    """

    def before_step(self) -> None:
        batches = [chunk.batch for chunk in self.trainer.chunks]
        own = [tuple(image.shape[1:]) for images, _ in batches for image in images]
        heights, widths = zip(
            *(size for rank in comm.all_gather(own) for size in rank), strict=True
        )
        for _, targets in batches:
            for target in targets:
                target["padded_size"] = max(heights), max(widths)
