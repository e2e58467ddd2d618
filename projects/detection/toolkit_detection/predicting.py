"""`toolkit predict`: COCO results for image files, and the images with their objects drawn."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from toolkit.data import ImageFile, named_images
from toolkit.utils import PredictionRequest, UserError, file_io, pictures, printable

from .drawing import caption, draw
from .geometry import select
from .results import coco_entries
from .samples import read_pixels

if TYPE_CHECKING:
    from .task import DetectionTask


def write_detections(task: "DetectionTask", request: PredictionRequest) -> None:
    """Write the detections as COCO results, adding `file_name` and `category_name` to each.

    The file holds every detection. Only those that reach `DETECTION.DRAW_THRESHOLD` are drawn, or
    printed if the request has no output.
    """
    request.refuse_all_but("draw")
    to_terminal = request.output in (None, "-")
    if to_terminal and request.draw:
        raise UserError("--draw needs --output, a .json file or a folder.")
    file, drawn = _destinations(Path("." if to_terminal else str(request.output)).expanduser())
    paths = _paths_by_name(request)
    threshold = task.cfg.DETECTION.DRAW_THRESHOLD
    # An image's id is its name, as a number if all names are distinct numbers, as in COCO.
    are_numbers = len({int(name) for name in paths if name.isdecimal()}) == len(paths)
    results = []
    for batch in request.batches(
        list(paths), lambda name: read_pixels(ImageFile(paths[name]), task.spec)
    ):
        for name, image in batch:
            found = task.detect_in_pixels(image)
            entries = coco_entries(
                int(name) if are_numbers else name, found, task.info["category_ids"]
            )
            results += [
                entry | {"file_name": paths[name], "category_name": task.classes[label]}
                for entry, label in zip(entries, found["labels"], strict=True)
            ]
            shown = select(found, found["scores"] >= threshold)
            if request.draw:
                pictures.write_png(drawn / f"{name}.png", draw(image, shown, task.classes))
            if request.output is None:
                print(printable(f"{paths[name]}: {len(shown['boxes'])} object(s)"))
                for row, box in enumerate(shown["boxes"].round().int().tolist()):
                    print(printable(f"  {caption(shown, row, task.classes)} at {box}"))
    if request.output == "-":
        print(json.dumps(results))
    # If no image could be read, do not replace an earlier file with an empty one.
    elif request.done and not to_terminal:
        file_io.write_text(file, json.dumps(results))
        print(f"Wrote {len(results)} detections in {request.done} images to {file}")
        if request.draw:
            print(f"Drew those with a score of at least {threshold:g} in {drawn}")


def _destinations(output: Path) -> tuple[Path, Path]:
    """The results file, and the folder for drawn images."""
    if output.is_dir() or not (output.suffix or output.exists()):
        return output / "coco_results.json", output / "drawn"
    if output.suffix.lower() != ".json":
        raise UserError(f"--output must be a .json file, a folder or -, not {output}.")
    return output, output.with_name(f"{output.stem}_drawn")


def _paths_by_name(request: PredictionRequest) -> dict[str, str]:
    """Give each image a unique name. Names keep their extensions only if two would collide."""
    images = named_images(request.inputs)
    paths = {os.path.splitext(name)[0]: path for path, name in images}
    if len(paths) < len(images):
        paths = {}
        for path, name in images:
            if paths.setdefault(name, path) != path:
                raise UserError(
                    f"{paths[name]} and {path} would get one image_id. Give the folder that holds "
                    "both."
                )
    return paths
