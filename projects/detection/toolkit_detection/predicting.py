"""`toolkit predict`: COCO results for image files, and the images with their objects drawn."""

import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor

from toolkit.data import ImageFile, ImageSpec, named_images
from toolkit.utils import PredictionRequest, UserError, file_io, pictures

from .drawing import Mark, class_marks, draw
from .geometry import Objects
from .results import coco_entries
from .samples import read_pixels


def write_detections(
    request: PredictionRequest,
    detect: Callable[[Tensor], Objects],
    spec: ImageSpec,
    classes: Sequence[str],
    category_ids: Sequence[int],
    shown_from: float,
) -> None:
    """Write the detections as COCO results, adding `file_name` and `category_name` to each.

    The file holds every detection. Only those with a score of at least `shown_from` are drawn, or
    printed if the request has no output.
    """
    request.refuse_all_but("draw")
    file, drawn_folder = _destinations(request)
    images = _unique_names(named_images(request.inputs))
    names, ids = dict(zip(category_ids, classes, strict=True)), _image_ids(list(images))
    results = []

    def read(name: str) -> Tensor:
        return read_pixels(ImageFile(images[name]), spec)

    for batch in request.batches(list(images), read):
        for name, image in batch:
            found = detect(image)
            results += [
                entry | {"file_name": images[name], "category_name": names[entry["category_id"]]}
                for entry in coco_entries(ids[name], found, category_ids)
            ]
            marks = class_marks(found, classes, shown_from)
            if request.output is None:
                _print(images[name], marks)
            if drawn_folder:
                pictures.write_png(drawn_folder / f"{name}.png", draw(image, marks[::-1]))
    if request.output == "-":
        print(json.dumps(results))
    # If no image could be read, do not replace an earlier file with an empty one.
    elif file and request.done:
        file_io.write_text(file, json.dumps(results))
        print(f"Wrote {len(results)} detections in {request.done} images to {file}")
        if drawn_folder:
            print(f"Drew those with a score of at least {shown_from:g} in {drawn_folder}")


def _destinations(request: PredictionRequest) -> tuple[Path | None, Path | None]:
    """The results file, and the folder for drawn images if they are wanted."""
    if request.output in (None, "-"):
        if request.draw:
            raise UserError("--draw needs --output, a .json file or a folder.")
        return None, None
    path = Path(request.output or "").expanduser()
    if path.suffix.lower() == ".json" and not path.is_dir():
        file, folder = path, path.with_name(f"{path.stem}_drawn")
    elif path.is_dir() or not (path.suffix or path.exists()):
        file, folder = path / "coco_results.json", path / "drawn"
    else:
        raise UserError(f"--output must be a .json file, a folder or -, not {request.output}.")
    return file, folder if request.draw else None


def _unique_names(images: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Map a unique name to each path. Names keep their extensions only if two would collide."""
    stems = [os.path.splitext(name)[0] for _, name in images]
    names = stems if len(set(stems)) == len(stems) else [name for _, name in images]
    paths: dict[str, str] = {}
    for name, (path, _) in zip(names, images, strict=True):
        if paths.setdefault(name, path) != path:
            raise UserError(
                f"{paths[name]} and {path} would get one image_id. Give the folder that holds both."
            )
    return paths


def _image_ids(names: Sequence[str]) -> dict[str, int | str]:
    """Each image's id: its name, as a number if all names are distinct numbers, as in COCO."""
    numbers = {int(name) for name in names if name.isdecimal()}
    return {name: int(name) if len(numbers) == len(names) else name for name in names}


def _print(path: str, marks: Sequence[Mark]) -> None:
    lines = [f"{path}: {len(marks)} object(s)"]
    for objects, row, caption, _ in marks:
        lines.append(f"  {caption} at {objects['boxes'][row].round().int().tolist()}")
    for line in lines:
        print("".join(letter if letter.isprintable() else "?" for letter in line))
