"""What to suggest for a key that does not exist."""

from collections.abc import Iterator, Mapping
from typing import Any

from toolkit.utils import did_you_mean

from .plugins import installed_plugins

# Keys of Detectron2 and pytorch_image_classification, with this toolkit's equivalents.
FOREIGN_KEYS = {
    "MODEL.META_ARCHITECTURE": "MODEL.NAME",
    "MODEL.BACKBONE": "MODEL.NAME and MODEL.ARGS (to freeze layers, SOLVER.FREEZE)",
    "MODEL.PIXEL_MEAN": "INPUT.MEAN, on the 0-1 scale",
    "MODEL.PIXEL_STD": "INPUT.STD, on the 0-1 scale",
    "INPUT.RANDOM_FLIP": "horizontal_flip in INPUT.AUGMENTATIONS",
    "INPUT.CROP": "random_crop in INPUT.AUGMENTATIONS",
    "INPUT.MIN_SIZE_TRAIN": "INPUT.SIZE",
    "INPUT.MIN_SIZE_TEST": "INPUT.SIZE",
    "DATALOADER.SAMPLER_TRAIN": "DATALOADER.SAMPLER",
    "SOLVER.LR_SCHEDULER_NAME": "SOLVER.SCHEDULER.NAME",
    "SOLVER.STEPS": "SOLVER.SCHEDULER.ARGS.milestones, with the scheduler multistep",
    "SOLVER.GAMMA": "SOLVER.SCHEDULER.ARGS.gamma, with the scheduler multistep",
    "SOLVER.BASE_LR_END": "SOLVER.SCHEDULER.ARGS.min_factor, as a share of BASE_LR",
    "SOLVER.MOMENTUM": "SOLVER.OPTIMIZER.ARGS.momentum",
    "SOLVER.NESTEROV": "SOLVER.OPTIMIZER.ARGS.nesterov",
    "SOLVER.WARMUP_ITERS": "SOLVER.WARMUP",
    "SOLVER.WARMUP_METHOD": "SOLVER.WARMUP_POWER",
    "SOLVER.WEIGHT_DECAY_NORM": "SOLVER.DECAY_NORMS_AND_BIASES",
    "SOLVER.WEIGHT_DECAY_BIAS": "SOLVER.DECAY_NORMS_AND_BIASES",
    "SOLVER.BIAS_LR_FACTOR": "SOLVER.LR_MULTIPLIERS, as {'*.bias': 2}",
    "SOLVER.CLIP_GRADIENTS": "SOLVER.CLIP_GRAD_NORM",
    "SOLVER.REFERENCE_WORLD_SIZE": "nothing: IMS_PER_BATCH is the same for any process count",
    "CUDNN_BENCHMARK": "CUDA.BENCHMARK",
    "VIS_PERIOD": "TENSORBOARD.IMAGES",
    "TRAIN.BATCH_SIZE": "SOLVER.IMS_PER_BATCH, summed over all processes",
    "TRAIN.BASE_LR": "SOLVER.BASE_LR",
    "TRAIN.OUTPUT_DIR": "OUTPUT_DIR",
    "TRAIN.SUBDIVISION": "SOLVER.ACCUMULATION_STEPS",
    "SCHEDULER.EPOCHS": "SOLVER.MAX_EPOCHS",
}


def unknown_key_hint(prefix: str, name: str, value: Any, section: Mapping[str, Any]) -> str:
    """Return a sentence that suggests what the unknown key `name` of `section` may have meant."""
    for path in _paths(prefix + name, value):
        if path.upper() in FOREIGN_KEYS:
            return f"For {path}, this toolkit has {FOREIGN_KEYS[path.upper()]}."
    if not prefix and name.lower() in installed_plugins():
        return f"Add {name.lower()} to PLUGINS."
    close = did_you_mean(name, section, list_up_to=0)
    if not close and "ARGS" in section:
        return f"If it is an argument, write {prefix}ARGS.{name}."
    for inner, child in section.items():
        if isinstance(child, Mapping) and name.upper() in child and name.upper() != "NAME":
            return f"Did you mean {prefix}{inner}.{name.upper()}?"
    return close or did_you_mean(name, section, list_up_to=30)


def _paths(path: str, value: Any) -> Iterator[str]:
    yield path
    if isinstance(value, Mapping):
        for name, child in value.items():
            yield from _paths(f"{path}.{name}", child)
