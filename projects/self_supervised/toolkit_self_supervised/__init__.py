"""Self-supervised learning of image features: SimCLR, MoCo, BYOL and DINO."""

from .config import add_config
from .layers import Mlp, full_precision, mean_over_pairs, over_views, require_positive
from .memory import Memory, Queue, RunningMean
from .methods.byol import Byol
from .methods.dino import Dino
from .methods.moco import Moco
from .methods.simclr import Simclr
from .task import SelfSupervisedTask

__all__ = [
    "Byol",
    "Dino",
    "Memory",
    "Mlp",
    "Moco",
    "Queue",
    "RunningMean",
    "SelfSupervisedTask",
    "Simclr",
    "add_config",
    "full_precision",
    "mean_over_pairs",
    "over_views",
    "require_positive",
]
