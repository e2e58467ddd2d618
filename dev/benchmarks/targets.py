"""The speeds that `dev.gpu_check` holds a GPU run against."""

from typing import NamedTuple


class Target(NamedTuple):
    """Our speed over the fastest contender of the group `against` should be at least `ratio`."""

    against: str
    ratio: float
    text: str


GPU_TARGETS = {
    "resnet20": Target("peers", 5.0, "5× the best default peer"),
    "resnet50": Target("ceiling", 0.97, "97% of the bare model"),
}

SPEEDRUN_SECONDS = 2.0  # on an H100, for the training steps of cifar10/speedrun
