"""Semantic segmentation: a label for every pixel."""

from .evaluators import MeanIoU
from .folders import MaskFolders
from .scenes import garment_scenes
from .task import SegmentationTask
from .unet import UNet

__all__ = ["MaskFolders", "MeanIoU", "SegmentationTask", "UNet", "garment_scenes"]
