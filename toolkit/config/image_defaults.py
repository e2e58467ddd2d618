"""The keys of image data and augmentation."""

from .node import CfgNode


def add_image_config(cfg: CfgNode) -> None:
    """Add `INPUT`, and the image keys of `DATASETS`, `TEST` and `MODEL`, to `cfg`."""
    _input(cfg)
    _datasets(cfg)
    cfg.TEST.define("FLIP", False, "Average the predictions for each image and its mirror image.")
    cfg.TEST.define(
        "SHIFT",
        0,
        "Also predict for each image moved this many pixels up and left, and down and right, with "
        "reflected borders. These two views together count as much as the unmoved image.",
        minimum=0,
    )
    cfg.MODEL.define(
        "CHANNELS_LAST",
        "auto",
        "Keep images and activations in channels-last memory format, which is faster. `auto` uses "
        "the format unless it changes the first step. `true` also converts the filters.",
        bool,
        auto=True,
        may_change=True,
    )


def _input(cfg: CfgNode) -> None:
    cfg.INPUT = CfgNode()
    cfg.INPUT.define_component(
        "AUGMENTATIONS", (), "The transforms to apply to training images, in order.", "transform"
    )
    define = cfg.INPUT.define
    follow = "it comes from the pretrained model, or else the dataset."
    define(
        "SIZE",
        (),
        f"The input size in pixels: one side, or height and width. If empty, {follow}",
        int,
        minimum=1,
    )
    define(
        "MAX_AUTO_SIZE",
        224,
        "The longest side, in pixels, that is chosen for image files when nothing else sets "
        "`SIZE`.",
        minimum=1,
        situational=True,
    )
    define(
        "CHANNELS",
        "auto",
        "The number of input channels: 1 is grey, 3 is RGB, and any other number is that many "
        f"bands. With `auto`, {follow}",
        int,
        auto=True,
        minimum=1,
    )
    define(
        "BANDS",
        (),
        "Which bands or pages of each file to use, counted from 0. If empty, all are used.",
        int,
        minimum=0,
    )
    define(
        "RANGE",
        "auto",
        "The stored pixel values that map to 0 and 1: `[low, high]`, or one such pair for each "
        "band. `auto` is 0 to 255 for 8-bit images, and is otherwise measured on the training "
        "images.",
        "any",
    )
    define(
        "MEAN",
        (),
        f"The mean to subtract from each channel, on the 0-1 scale. If empty, {follow}",
        float,
    )
    define(
        "STD",
        (),
        f"The standard deviation to divide each channel by, on the 0-1 scale. If empty, {follow}",
        float,
    )
    define(
        "CROP_FRACTION",
        "auto",
        "The fraction of the resized image that the centre crop keeps. `auto` is the pretrained "
        "model's value, 0.875 for ImageNet, and otherwise 1.",
        float,
        auto=True,
        minimum=0.1,
        maximum=1,
    )
    define(
        "INTERPOLATION",
        "auto",
        "How images are resized. `auto` is the pretrained model's method, or else bilinear.",
        choices=("auto", "bilinear", "bicubic", "nearest"),
    )


def _datasets(cfg: CfgNode) -> None:
    define = cfg.DATASETS.define
    define(
        "ROOT",
        "",
        "The folder that holds the standard datasets. If empty, it is `$TOOLKIT_DATASETS`, or "
        "else `datasets` in the toolkit's cache folder.",
        "path",
        may_change=True,
        situational=True,
    )
    define(
        "DOWNLOAD",
        True,
        "Download a standard dataset if it is missing.",
        may_change=True,
        situational=True,
    )
    define(
        "MIRROR",
        "",
        "The URL of a folder to download datasets from, instead of the publisher's address.",
        may_change=True,
        situational=True,
    )
    define(
        "VAL_FRACTION",
        0.0,
        "Hold out this fraction of each class of `TRAIN`, and use it as `VAL`.",
        minimum=0,
        maximum=0.9,
    )
    define(
        "FOLDS",
        0,
        "Split `TRAIN` into this many stratified folds, and use fold `FOLD` as `VAL`. 0 turns "
        "folds off.",
        minimum=0,
    )
    define("FOLD", 0, "The fold that is held out, counted from 0.", minimum=0)
    define(
        "SPLIT_SEED",
        0,
        "The seed of the split made by `VAL_FRACTION` or `FOLDS`. The split does not depend on "
        "`SEED`.",
        minimum=0,
    )
    define(
        "SKIP_UNREADABLE",
        False,
        "Read every image file at the start of the run, leave out the files that cannot be read, "
        "and report their number.",
    )
    define(
        "CACHE",
        False,
        "Decode the training files once, at the input size, and keep the images on the device.",
    )
