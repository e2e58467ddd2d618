"""The learning-rate schedules of k-diffusion. Each warms up by the factor 1 - warmup ** (t + 1)."""

from collections.abc import Callable

from toolkit.solver import SCHEDULER_REGISTRY

Schedule = Callable[[int], float]


def _warmed(schedule: Schedule, warmup: float, min_factor: float) -> Schedule:
    if not 0 <= warmup < 1:
        raise ValueError(f"warmup is a factor from 0 to below 1, such as 0.99; got {warmup}")
    return lambda step: (1 - warmup ** (step + 1)) * max(min_factor, schedule(step))


@SCHEDULER_REGISTRY.register()
def inverse(
    inv_gamma: float = 20000, power: float = 1.0, warmup: float = 0.0, min_factor: float = 0.0
) -> Schedule:
    """(1 + t / inv_gamma) ** -power. With power 0, only the warm-up is left."""
    if inv_gamma <= 0 or power < 0:
        raise ValueError("inv_gamma must be positive, and power must not be negative")
    return _warmed(lambda step: (1 + step / inv_gamma) ** -power, warmup, min_factor)


@SCHEDULER_REGISTRY.register()
def exponential(
    num_steps: float, decay: float = 0.5, warmup: float = 0.0, min_factor: float = 0.0
) -> Schedule:
    """Falls smoothly by the factor `decay` in every `num_steps` steps."""
    if num_steps <= 0 or not 0 < decay <= 1:
        raise ValueError("num_steps must be positive, and decay above 0 and at most 1")
    return _warmed(lambda step: decay ** (step / num_steps), warmup, min_factor)
