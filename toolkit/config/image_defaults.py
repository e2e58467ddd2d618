"""The keys of image data and augmentation."""

from .node import CfgNode


def add_image_config(cfg: CfgNode) -> None:
    _input(cfg)
    _datasets(cfg)
    cfg.TEST.define("FLIP", False, "Average the predictions for each image and its mirror image.")
    cfg.MODEL.define(
        "CHANNELS_LAST",
        "auto",
        "Keep images and activations channels-last in memory, which is faster. `auto` does unless "
        "a trial forward pass fails with it; `true` converts the convolution weights too.",
        bool,
        auto=True,
    )


def _input(cfg: CfgNode) -> None:
    cfg.INPUT = CfgNode()
    cfg.INPUT.define_component("AUGMENTATIONS", (), "Training transforms, in order.", "transform")
    define, follow = cfg.INPUT.define, "follow the pretrained model, else the dataset."
    define("SIZE", (), f"One side, or height and width. Empty: {follow}", int, minimum=1)
    define(
        "MAX_AUTO_SIZE",
        224,
        "The longest side to choose for image files when nothing else sets `SIZE`.",
        minimum=1,
        situational=True,
    )
    define(
        "CHANNELS",
        "auto",
        f"1 is grey, 3 is RGB, and any other number is that many bands. `auto`: {follow}",
        int,
        auto=True,
        minimum=1,
    )
    define(
        "BANDS", (), "The bands or pages of each file to use, from 0. Empty: all.", int, minimum=0
    )
    define(
        "RANGE",
        "auto",
        "The stored values that map to 0 and 1: `[low, high]`, or such a pair for each band. "
        "`auto`: 0 to 255 for 8-bit images, else measured on the training images.",
        "any",
    )
    define("MEAN", (), f"Per channel, on the 0-1 scale. Empty: {follow}", float)
    define("STD", (), f"Per channel, on the 0-1 scale. Empty: {follow}", float)
    define(
        "CROP_FRACTION",
        "auto",
        "The share of the resized image that the centre crop keeps. `auto`: the pretrained "
        "model's, 0.875 for ImageNet, else 1.",
        float,
        auto=True,
        minimum=0.1,
        maximum=1,
    )
    define(
        "INTERPOLATION",
        "auto",
        "How images are resized. `auto`: as for the pretrained model, else bilinear.",
        choices=("auto", "bilinear", "bicubic", "nearest"),
    )


def _datasets(cfg: CfgNode) -> None:
    define = cfg.DATASETS.define
    define(
        "ROOT",
        "",
        "The folder of the standard datasets. Empty: `$TOOLKIT_DATASETS`, else `datasets` in the "
        "toolkit's cache folder.",
        "path",
        may_change=True,
        situational=True,
    )
    define(
        "DOWNLOAD",
        True,
        "Download a standard dataset that is missing.",
        may_change=True,
        situational=True,
    )
    define(
        "MIRROR",
        "",
        "The URL of a folder to download from, in place of the publisher's.",
        may_change=True,
        situational=True,
    )
    define(
        "VAL_FRACTION",
        0.0,
        "Hold out this share of each class of `TRAIN`, and use it as `VAL`.",
        minimum=0,
        maximum=0.9,
    )
    define(
        "FOLDS",
        0,
        "Deal `TRAIN` into this many stratified folds, and use fold `FOLD` as `VAL`. 0: no folds.",
        minimum=0,
    )
    define("FOLD", 0, "The fold that is held out, counted from 0.", minimum=0)
    define(
        "SPLIT_SEED",
        0,
        "Picks the split of `VAL_FRACTION` or `FOLDS`, whatever `SEED` is.",
        minimum=0,
    )
    define(
        "SKIP_UNREADABLE",
        False,
        "Read every image file at the start, and count and leave out those that fail.",
    )
    define(
        "CACHE",
        False,
        "Decode the training files once, at the input size, and keep them on the device.",
    )
