"""The speeds that `dev.gpu_check` holds a run on an H100 against."""

from typing import Literal, NamedTuple


class Target(NamedTuple):
    """With our defaults, our speed over the rival's should be at least `ratio`."""

    workload: str
    ratio: float
    rival: Literal["a plain loop", "a compiled loop", "the bare model"]
    bfloat16: bool = False


GPU_TARGETS = {
    "resnet20_plain": Target("resnet20", 5.0, "a plain loop"),
    "gpt_plain": Target("gpt", 5.0, "a plain loop"),
    "resnet20_bfloat16": Target("resnet20", 2.0, "a compiled loop", bfloat16=True),
    "gpt_bfloat16": Target("gpt", 2.0, "a compiled loop", bfloat16=True),
    "resnet50_bare": Target("resnet50", 0.97, "the bare model"),
    "resnet50_compiled": Target("resnet50", 1.0, "a compiled loop"),
}

# For the training steps of cifar10/speedrun, which must reach this accuracy.
SPEEDRUN_SECONDS, SPEEDRUN_ACCURACY = 1.2, 0.94
