"""ImageNet, as class folders that the user provides."""

from toolkit.config import CfgNode
from toolkit.data.files import find_folder
from toolkit.data.registry import DATASET_REGISTRY
from toolkit.utils import UserError

from .base import ImageFiles
from .download import datasets_root
from .folder import read_folder

_PREPROCESSING = {
    "image_size": (224, 224),
    "in_channels": 3,
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "crop_fraction": 224 / 256,
}


def _load(cfg: CfgNode, split: str) -> ImageFiles:
    root = datasets_root(cfg)
    folders = [find_folder(root, "imagenet", split), find_folder(root, split)]
    folder = next((folder for folder in folders if folder.is_dir()), None)
    dataset = None if folder is None else read_folder(folder)
    if dataset is None or not dataset.classes:
        raise UserError(
            f"ImageNet cannot be downloaded for you. Arrange it as {folders[0]}/<class>/<image>, "
            "or point DATASETS.ROOT or $TOOLKIT_DATASETS to the folder that holds `imagenet`."
        )
    dataset.preprocessing = dict(_PREPROCESSING)
    return dataset


@DATASET_REGISTRY.register()
def imagenet_train(cfg: CfgNode) -> ImageFiles:
    """ImageNet's training images, from the class folders in `imagenet/train`.

    The default preprocessing is the usual one: a 224×224 crop of the image scaled to 256, with
    ImageNet's mean and standard deviation.

    Args:
        cfg: the run's config. The folder `imagenet` must be under `DATASETS.ROOT`.

    Returns:
        The image files, with one class for each folder.

    Raises:
        UserError: if the class folders are missing. ImageNet is never downloaded.
    """
    return _load(cfg, "train")


@DATASET_REGISTRY.register(name="imagenet_test")
@DATASET_REGISTRY.register()
def imagenet_val(cfg: CfgNode) -> ImageFiles:
    """ImageNet's validation images, from the class folders in `imagenet/val`.

    Results on ImageNet are reported on this split, so it is also registered as `imagenet_test`.

    Args:
        cfg: the run's config. The folder `imagenet` must be under `DATASETS.ROOT`.

    Returns:
        The image files, with one class for each folder.

    Raises:
        UserError: if the class folders are missing. ImageNet is never downloaded.
    """
    return _load(cfg, "val")
