"""Masks that are images with one id for each instance."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from toolkit.config import CfgNode
from toolkit.data import DATASET_REGISTRY, files_by_stem, find_images, pair_by_stem, read_mask
from toolkit.utils import UserError

from ..masks import encode, library
from .files import BoxFiles, Exif, Labelled

_ENDING = "_mask"
_USUALLY_VOID = 255


@DATASET_REGISTRY.register()
def instance_folder(
    images: Path,
    masks: Path | None = None,
    class_name: str = "object",
    background: Sequence[int] = (),
    exif: Exif = "auto",
    cfg: CfgNode | None = None,
) -> BoxFiles:
    """Reads objects of one class from masks in which each object has a number of its own.

    A mask is a grey or palette image, or a `.npy` array. It has its image's name, to which all
    masks may add `_mask`.

    Args:
        images: the folder of the images.
        masks: the folder of the masks. By default they lie beside the images.
        class_name: what the objects are.
        background: the numbers that are no object. The default is 0. It must be given if a mask has
            255 but not 254, which often marks outlines or all objects at once.
        exif: for images with an EXIF orientation, whether the masks fit the `upright` image or its
            `stored` pixels. `auto` decides from their size.
        cfg: the config, for `DATASETS.SKIP_UNREADABLE`. The task supplies it.

    Returns:
        A dataset of images and their objects, as `BoxFiles` describes.

    Raises:
        UserError: if a mask is missing, unreadable or ambiguous, or an image fails the checks of
            `BoxFiles`.
    """
    folder = masks or images
    partners = find_images(folder)
    has_ending = all(Path(path).stem.lower().endswith(_ENDING) for path in partners)
    ending = _ENDING if has_ending or Path(folder) == Path(images) else ""
    pairs = pair_by_stem(
        find_images(images), images, partners, folder, ending=ending, required="mask"
    )
    found = []
    for name, path in files_by_stem(pairs, images).items():
        pixels = np.asfortranarray(read_mask(pairs[path]))
        ids = np.setdiff1d(pixels, background or [0])
        if not background and _USUALLY_VOID in ids and _USUALLY_VOID - 1 not in ids:
            raise UserError(
                f"{pairs[path]} has the number 255. Give instance_folder `background: [0, 255]` if "
                "that marks outlines, or `background: [0]` if it is one object."
            )
        image = Labelled(path, name, pixels.shape)
        for place, number in enumerate(ids):
            image.masks[place] = encode(pixels == number)
            left, top, width, height = library().toBbox(image.masks[place])
            image.objects.append((left, top, left + width, top + height, 0, 0, 0, 0))
        found.append(image)
    return BoxFiles(found, [class_name], folder, exif=exif, cfg=cfg)
