"""Pascal VOC's XML annotations, which LabelImg writes too."""

import os
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from toolkit.config import CfgNode
from toolkit.data import (
    DATASET_REGISTRY,
    files_by_stem,
    find_files,
    find_folder,
    find_images,
    pair_by_stem,
)
from toolkit.utils import Size, UserError, did_you_mean, file_io

from .files import BoxFiles, Exif, Labelled, class_name, finite_numbers


@DATASET_REGISTRY.register()
def voc_folder(
    root: Path,
    split: str = "",
    exif: Exif = "auto",
    cfg: CfgNode | None = None,
    unlabelled: Literal["empty", "skip"] | None = None,
) -> BoxFiles:
    """Reads images and boxes from a folder of Pascal VOC annotations.

    In the standard layout, `root/ImageSets/Main/<split>.txt` lists the names. Each name has an
    image in `root/JPEGImages` (or `root/images`) and an XML file in `root/Annotations`. If there is
    no `Annotations` folder, the XML files must lie beside their images, in `root` or
    `root/<split>`.

    Classes are sorted by name. An image's id is its name without the extension.

    Args:
        root: the dataset's folder.
        split: the name of the list or subfolder to read. If it is empty, every XML file is read.
        exif: for images with an EXIF orientation, whether the boxes were drawn on the `upright`
            image or on its `stored` pixels. `auto` decides from the stated size.
        cfg: the config, for `DATASETS.SKIP_UNREADABLE`. The task supplies it.
        unlabelled: whether images without an XML file are `empty` of objects, or are to be left out
            (`skip`). It is needed only if there are such images and no list.

    Returns:
        A dataset of images and their boxes, as `BoxFiles` describes.

    Raises:
        UserError: if a folder, the split's list or an XML file is missing or invalid, or an image
            fails the checks of `BoxFiles`.
    """
    xml_folder = find_folder(root, "Annotations")
    image_folder = find_folder(root, "JPEGImages")
    is_standard = xml_folder.is_dir()
    if not is_standard:
        xml_folder = image_folder = find_folder(root, split)
    elif not image_folder.is_dir():
        image_folder = find_folder(root, "images")
    xml_files = files_by_stem(find_files(xml_folder, [".xml"]), xml_folder)
    if not xml_files:
        raise UserError(
            f"There are no XML files in {xml_folder}. Give voc_folder the folder that holds "
            "Annotations, JPEGImages and ImageSets."
        )
    paths = find_images(image_folder)
    paired = pair_by_stem(paths, image_folder, xml_files.values(), xml_folder)
    pictures = {xml: path for path, xml in paired.items()}
    names = list(xml_files)
    alone = [path for path in paths if path not in paired]
    if is_standard and split:
        names = _listed(root, split, xml_files)
        alone = []
    if alone and not unlabelled:
        raise UserError(
            f"{len(alone)} images have no XML file, such as {alone[0]}. Give voc_folder "
            "`unlabelled: empty` if they show no object, or `unlabelled: skip` to leave them out."
        )
    parsed = {name: _parse(xml_files[name]) for name in names}
    classes = sorted({kind for _, objects in parsed.values() for kind, _, _ in objects})
    images = []
    for name, (size, objects) in parsed.items():
        path = pictures.get(xml_files[name], f"{image_folder / name}.jpg")
        rows = [(*box, classes.index(kind), 0, difficult, 0) for kind, box, difficult in objects]
        images.append(Labelled(path, name, size, rows))
    if unlabelled == "empty":
        images += [
            Labelled(path, name) for name, path in files_by_stem(alone, image_folder).items()
        ]
    return BoxFiles(images, classes, f"{root} ({split})" if split else root, exif=exif, cfg=cfg)


def _listed(root: Path, split: str, xml_files: dict[str, str]) -> list[str]:
    path = find_folder(root, "ImageSets", "Main", f"{split}.txt")
    if not path.is_file():
        hint = did_you_mean(split, [each.stem for each in path.parent.glob("*.txt")])
        raise UserError(f"There is no {path} to list the split {split!r}. {hint}".rstrip())
    names = []
    for line in filter(None, map(str.strip, file_io.read_text(path).splitlines())):
        name = line if line in xml_files else os.path.splitext(line)[0]
        if name not in xml_files:
            raise UserError(f"{path} lists {line!r:.100}, which has no XML file in Annotations.")
        names.append(name)
    return names


def _parse(path: str) -> tuple[Size | None, list[tuple[str, list[float], bool]]]:
    """The stated (H, W) or None, and each object's class, corners and `difficult` flag."""
    try:
        tree = ElementTree.parse(path).getroot()
        if tree.tag != "annotation":
            raise ValueError(f"it holds <{tree.tag}>, not <annotation>")
        height, width = finite_numbers(
            _text(tree, f"size/{side}", "0") for side in ("height", "width")
        )
        objects = [
            (
                class_name(_text(entry, "name")),
                finite_numbers(
                    _text(entry, f"bndbox/{edge}") for edge in ("xmin", "ymin", "xmax", "ymax")
                ),
                _text(entry, "difficult", "0").lower() in ("1", "true"),
            )
            for entry in tree.findall("object")
        ]
    except (ElementTree.ParseError, OSError, ValueError, LookupError) as error:
        raise UserError(f"Cannot read the annotation {path}: {error}.") from None
    return (int(height), int(width)) if height and width else None, objects


def _text(element: ElementTree.Element, tag: str, default: str = "") -> str:
    text = (element.findtext(tag) or "").strip() or default
    if not text:
        raise ValueError(f"an object has no {tag}")
    return text
