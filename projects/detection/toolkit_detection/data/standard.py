"""BCCD and COCO, as their publishers lay them out, under `DATASETS.ROOT`."""

import functools

from toolkit.config import CfgNode
from toolkit.data import DATASET_REGISTRY, datasets_root
from toolkit.utils import UserError

from .coco import coco_json
from .files import BoxFiles
from .voc import voc_folder

_OR_SET_ROOT = "or point DATASETS.ROOT or $TOOLKIT_DATASETS to the folder that holds it."


def bccd(split: str, /, cfg: CfgNode) -> BoxFiles:
    """BCCD: blood smears with red cells, white cells and platelets.

    Args:
        split: `train`, `val`, `trainval` or `test`, which the registered name selects.
        cfg: the config, for `DATASETS.ROOT`. The task supplies it.

    Returns:
        A dataset of upright images and their boxes, as `BoxFiles` describes.

    Raises:
        UserError: if the folder `BCCD` is not under the datasets' root, or its files are invalid.
    """
    if not (folder := datasets_root(cfg) / "BCCD").is_dir():
        raise UserError(
            f"There is no {folder}. Copy the folder BCCD of "
            f"https://github.com/Shenggan/BCCD_Dataset there, {_OR_SET_ROOT}"
        )
    return voc_folder(folder, split, cfg=cfg)


def coco_2017(split: str, /, cfg: CfgNode) -> BoxFiles:
    """COCO 2017, with 80 classes.

    Args:
        split: `train` or `val`, which the registered name selects.
        cfg: the config, for `DATASETS.ROOT`. The task supplies it.

    Returns:
        A dataset of upright images and their boxes, as `BoxFiles` describes.

    Raises:
        UserError: if the files are not in `coco` under the datasets' root, or are invalid.
    """
    folder = datasets_root(cfg) / "coco"
    if not (annotations := folder / "annotations" / f"instances_{split}2017.json").is_file():
        raise UserError(
            f"There is no {annotations}. Unpack {split}2017.zip and annotations_trainval2017.zip "
            f"of https://cocodataset.org in {folder}, {_OR_SET_ROOT}"
        )
    return coco_json(annotations, folder / f"{split}2017", cfg=cfg)


for _split in "train", "val", "trainval", "test":
    DATASET_REGISTRY.register(functools.partial(bccd, _split), name=f"bccd_{_split}")
for _split in "train", "val":
    DATASET_REGISTRY.register(functools.partial(coco_2017, _split), name=f"coco_2017_{_split}")
