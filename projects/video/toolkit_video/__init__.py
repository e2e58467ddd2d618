"""Video diffusion: inflate a pretrained image U-Net, and fine-tune it on clips."""

from . import cache, models, moving, schedule, stored  # noqa: F401  (they register components)
from .base import Base, load_unet, save_folder
from .config import add_config
from .task import VideoTask
from .unet import VideoUNet

__all__ = ["Base", "VideoTask", "VideoUNet", "add_config", "load_unet", "save_folder"]
