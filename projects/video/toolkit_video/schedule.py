"""A learning rate that is held, then decays over the last part of the run."""

from collections.abc import Callable
from dataclasses import replace

from toolkit.config import Length, Share, Timeline
from toolkit.solver import SCHEDULER_REGISTRY


@SCHEDULER_REGISTRY.register()
def flat_cosine(
    timeline: Timeline, decay: Length = 0, min_factor: Share = 1e-4
) -> Callable[[int], float]:
    """Holds the learning rate, then lowers it along half a cosine over the end of the run.

    Args:
        timeline: The run's timeline, which the trainer supplies.
        decay: The length of the decay, in steps or as a length such as `50%`. It is shortened if it
            would overlap the warm-up. 0 keeps the rate flat.
        min_factor: The final rate, as a fraction of the base rate.
    """
    start = max(timeline.max_iter - timeline.steps(decay, "flat_cosine's decay"), timeline.warmup)
    return SCHEDULER_REGISTRY.get("cosine")(replace(timeline, warmup=start), min_factor)
