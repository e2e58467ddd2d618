"""The keys of image data and augmentation."""

from .node import CfgNode


def add_image_config(cfg: CfgNode) -> None:
    cfg.INPUT = CfgNode()
    cfg.INPUT.define_component("AUGMENTATIONS", (), "Training transforms, in order.", "transform")
    cfg.INPUT.define("SIZE", (), "Height and width. Empty: follow the dataset.", int, minimum=1)
    cfg.INPUT.define("MEAN", (), "Per channel, on the 0-1 scale. Empty: follow the dataset.", float)
    cfg.INPUT.define("STD", (), "Per channel, on the 0-1 scale. Empty: follow the dataset.", float)
