"""The learning-rate schedules of k-diffusion. Each warms up by the factor 1 - warmup ** (t + 1)."""

from collections.abc import Callable

from toolkit.config import NonNegative, Positive, Share
from toolkit.solver import SCHEDULER_REGISTRY

Schedule = Callable[[int], float]


def _warmed(schedule: Schedule, warmup: float, min_factor: float) -> Schedule:
    if not 0 <= warmup < 1:
        raise ValueError(f"warmup is a factor from 0 to below 1, such as 0.99; got {warmup}")
    return lambda step: (1 - warmup ** (step + 1)) * max(min_factor, schedule(step))


@SCHEDULER_REGISTRY.register()
def inverse(
    inv_gamma: Positive = 20000,
    power: NonNegative = 1.0,
    warmup: float = 0.0,
    min_factor: float = 0.0,
) -> Schedule:
    """Scales the learning rate at step t by (1 + t / inv_gamma) ** -power.

    Args:
        inv_gamma: The number of steps after which the factor is 2 ** -power.
        power: The exponent. With 0, only the warm-up remains.
        warmup: The rate is also multiplied by 1 - warmup ** (t + 1). 0 means no warm-up.
        min_factor: The lowest factor, before the warm-up is applied.

    Raises:
        ValueError: Unless 0 <= `warmup` < 1.
    """
    return _warmed(lambda step: (1 + step / inv_gamma) ** -power, warmup, min_factor)


@SCHEDULER_REGISTRY.register()
def exponential(
    num_steps: Positive, decay: Share = 0.5, warmup: float = 0.0, min_factor: float = 0.0
) -> Schedule:
    """Lowers the learning rate smoothly, by the factor `decay` every `num_steps` steps.

    Args:
        num_steps: The number of steps over which the rate falls by `decay`.
        decay: The factor by which the rate falls.
        warmup: The rate at step t is also multiplied by 1 - warmup ** (t + 1). 0 means no warm-up.
        min_factor: The lowest factor, before the warm-up is applied.

    Raises:
        ValueError: If `decay` is 0, or unless 0 <= `warmup` < 1.
    """
    if not decay:
        raise ValueError("decay must be above 0, or the rate would be 0 from the second step")
    return _warmed(lambda step: decay ** (step / num_steps), warmup, min_factor)
