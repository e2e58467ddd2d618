"""`toolkit predict`: a PNG mask for each image, at its size and under its name."""

import os
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from toolkit.data import ImageFile, named_images
from toolkit.utils import PredictionRequest, UserError, file_io, pictures

from .evaluators import overlay
from .scaling import Scaling, Whole

OVERLAYS = "overlays"

_ROWS_AT_ONCE = 256


class _Job(NamedTuple):
    source: str
    mask: Path
    overlay: Path | None


def write_masks(
    request: PredictionRequest,
    scaling: Scaling,
    segment: Callable[[Whole], Tensor],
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
    stored = np.array(values, np.uint8 if max(values) < 256 else np.uint16)
    request.batch_size = 1  # The images may be large, and their windows are batched instead.
    for ((job, whole),) in request.batches(jobs, lambda job: scaling.whole(ImageFile(job.source))):
        mask = segment(whole)
        pictures.write_png(job.mask, Image.fromarray(stored[mask.numpy()]))
        if job.overlay:
            parts = zip(whole.image.split(_ROWS_AT_ONCE, 1), mask.split(_ROWS_AT_ONCE), strict=True)
            tinted = [
                overlay(pictures.to_rgb(image[None]), part[None].long())[0] for image, part in parts
            ]
            pictures.write_png(job.overlay, torch.cat(tinted, dim=1))
    if request.done:
        legend = ", ".join(f"{value} {name}" for value, name in zip(values, classes, strict=True))
        legend = textwrap.shorten(legend, 200)
        print(f"Wrote {request.done} mask(s) to {request.output}. Their values: {legend}")


def _plan(request: PredictionRequest) -> list[_Job]:
    output = Path(request.output or "-").expanduser()
    if str(output) == "-" or output.suffix.lower() in (".csv", ".json"):
        raise UserError("Masks are written as PNG files. Give a folder for them: --output masks/")
    named: dict[tuple[str, str], str] = {}
    for path, name in named_images(request.inputs):
        named.setdefault((os.path.realpath(path), name), path)
    is_one_file = output.suffix.lower() == ".png" and not output.is_dir()
    if is_one_file and len(named) > 1:
        raise UserError(f"--output {output} is one file, for {len(named)} images. Give a folder.")
    folder = output.parent if is_one_file else output
    if folder.is_file():
        raise UserError(f"{folder} is a file. Give --output a folder.")
    jobs = []
    sources: dict[str, str] = {}
    for (_, name), source in named.items():
        own = Path(output.name if is_one_file else name).with_suffix(".png")
        job = _Job(source, folder / own, folder / OVERLAYS / own if request.draw else None)
        jobs.append(job)
        for target in filter(None, (job.mask, job.overlay)):
            file_io.check_writable(target)
            # Some file systems ignore letter case.
            other = sources.setdefault(str(target).casefold(), source)
            if other != source:
                raise UserError(
                    f"{other} and {source} would both be written to {target}. Rename one, give the "
                    "folder above both, or predict them into separate folders."
                )
    return jobs
