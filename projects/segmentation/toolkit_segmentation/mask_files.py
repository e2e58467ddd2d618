"""`toolkit predict`: a PNG mask for each image, at its size and under its name."""

import os
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from toolkit.data import named_images
from toolkit.utils import PredictionRequest, UserError, file_io, pictures

from .evaluators import overlay
from .scaling import Scaling
from .windows import Windows

_ROWS_AT_ONCE = 256


def write_masks(
    request: PredictionRequest,
    scaling: Scaling,
    windows: Windows,
    classes: Sequence[str],
    values: Sequence[int],
) -> None:
    """Write grey PNGs in which class i has the value `values[i]`, and with `draw`, overlays.

    Raises:
        UserError: before anything is written, if two results would share a file, or if one would
            replace a file that this command did not write.
    """
    request.refuse_all_but("draw")
    jobs = _plan(request)
    stored = np.array(values, np.min_scalar_type(max(values)))
    request.batch_size = 1  # The images may be large, and their windows are batched instead.
    for (((_, files), whole),) in request.batches(jobs, lambda job: scaling.whole(job[0])):
        mask = windows.segment(whole.scaled, whole.size)
        pictures.write_png(files[0], Image.fromarray(stored[mask.numpy()]))
        if request.draw:
            parts = map(overlay, whole.image[0].split(_ROWS_AT_ONCE, 1), mask.split(_ROWS_AT_ONCE))
            pictures.write_png(files[1], torch.cat(list(parts), dim=1))
    if request.done:
        legend = ", ".join(f"{value} {name}" for value, name in zip(values, classes, strict=True))
        legend = textwrap.shorten(legend, 200)
        print(f"Wrote {request.done} mask(s) to {request.output}. Their values: {legend}")


def _plan(request: PredictionRequest) -> list[tuple[str, list[Path]]]:
    """List each image with the file for its mask and, with `draw`, that for its overlay."""
    output = Path(request.output or "-").expanduser()
    is_file = output.is_file() or output.suffix.lower() in (".csv", ".json", ".png")
    if str(output) == "-" or is_file:
        raise UserError("Masks are written as PNG files. Give a folder for them: --output masks/")
    folders = [output, output / "overlays"] if request.draw else [output]
    # An image that is named twice is predicted once.
    named = {(os.path.realpath(path), name): path for path, name in named_images(request.inputs)}
    jobs = []
    sources: dict[str, str] = {}
    for (_, name), source in named.items():
        files = [(folder / name).with_suffix(".png") for folder in folders]
        jobs.append((source, files))
        for file in files:
            file_io.check_writable(file)
            # Some file systems ignore letter case.
            other = sources.setdefault(str(file).casefold(), source)
            if other != source:
                raise UserError(
                    f"{other} and {source} would both be written to {file}. Rename one, give the "
                    "folder above both, or predict them into separate folders."
                )
    return jobs
