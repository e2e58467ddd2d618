"""BCCD, COCO and the nuclei of the 2018 Data Science Bowl, under `DATASETS.ROOT`."""

from functools import partial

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
        A dataset of images and their objects, as `BoxFiles` describes.

    Raises:
        UserError: if the folder `BCCD` is not under the datasets' root, or its files are invalid.
    """
    folder = datasets_root(cfg) / "BCCD"
    if not folder.is_dir():
        raise UserError(
            f"There is no {folder}. Copy the folder BCCD of "
            f"https://github.com/Shenggan/BCCD_Dataset there, {_OR_SET_ROOT}"
        )
    return voc_folder(folder, split, cfg=cfg)


def coco_2017(kind: str, split: str, /, cfg: CfgNode) -> BoxFiles:
    """COCO 2017: 80 classes with masks, or people with keypoints too.

    Args:
        kind: `instances` or `person_keypoints`, which the registered name selects.
        split: `train` or `val`, which it selects too.
        cfg: the config, for `DATASETS.ROOT`. The task supplies it.

    Returns:
        A dataset of images and their objects, as `BoxFiles` describes.

    Raises:
        UserError: if the files are not in `coco` under the datasets' root, or are invalid.
    """
    folder = datasets_root(cfg) / "coco"
    annotations = folder / "annotations" / f"{kind}_{split}2017.json"
    if not annotations.is_file():
        raise UserError(
            f"There is no {annotations}. Unpack {split}2017.zip and annotations_trainval2017.zip "
            f"of https://cocodataset.org in {folder}, {_OR_SET_ROOT}"
        )
    return coco_json(annotations, folder / f"{split}2017", cfg=cfg)


def nuclei(split: str, /, cfg: CfgNode) -> BoxFiles:
    """Microscope images of the 2018 Data Science Bowl, with a mask for each nucleus.

    Args:
        split: `train` or `test`, which the registered name selects.
        cfg: the config, for `DATASETS.ROOT`. The task supplies it.

    Returns:
        A dataset of images and their objects, as `BoxFiles` describes.

    Raises:
        UserError: if the files are not in `nuclei` under the datasets' root, or are invalid.
    """
    folder = datasets_root(cfg) / "nuclei"
    if not folder.is_dir():
        raise UserError(
            f"There is no {folder}. Put images of https://bbbc.broadinstitute.org/BBBC038 into its "
            f"folder images, with the COCO files train.json and test.json beside it, {_OR_SET_ROOT}"
        )
    return coco_json(folder / f"{split}.json", folder / "images", cfg=cfg)


for _split in "train", "val", "trainval", "test":
    DATASET_REGISTRY.register(partial(bccd, _split), name=f"bccd_{_split}")
for _split in "train", "val":
    for _kind, _name in ("instances", "coco_2017"), ("person_keypoints", "keypoints_coco_2017"):
        DATASET_REGISTRY.register(partial(coco_2017, _kind, _split), name=f"{_name}_{_split}")
for _split in "train", "test":
    DATASET_REGISTRY.register(partial(nuclei, _split), name=f"nuclei_{_split}")
