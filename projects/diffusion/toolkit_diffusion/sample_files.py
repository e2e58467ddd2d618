"""What `toolkit sample` writes: numbered PNG files or a table of points, and `grid.png`.

A sample depends only on the seed and its number, not on the batch size or the number of processes.
"""

import functools
from typing import Any

import torch

from toolkit.utils import SampleRequest, UserError, comm, did_you_mean, file_io, pictures

from .data import Batch
from .pictures import POINT_SHAPE, Gallery, to_uint8

_FIELDS = {"label": "labels", "text": "prompts", "source": "images"}


def write_samples(task: Any, request: SampleRequest) -> None:
    """Write the samples that `request` asks of `task`, which is a `GenerativeTask`."""
    request.refuse_all_but("count", "batch_size", *(_FIELDS[name] for name in task.reads))
    folder, count = request.output, request.count or 64
    if folder.is_file():
        raise UserError(f"{folder} exists and is not an empty folder. Choose another --output.")
    conditions = functools.partial(_conditions, task, _given_conditions(task, request))
    indices = comm.shard(count)
    numbers, gallery = iter(indices), Gallery(indices)
    for _, samples in task.samples(indices, request.seed, request.batch_size or 64, conditions):
        gallery.add(samples)
        for pixels in to_uint8(samples) if task.shape != POINT_SHAPE else ():
            pictures.write_png(folder / f"{next(numbers):06d}.png", pixels)
    gallery.save(folder / "grid.png", len(request.labels or task.classes))
    points = gallery.gather().flatten(1).tolist() if task.shape == POINT_SHAPE else None
    if comm.is_main_process():
        if points is not None:
            rows = [f"{x},{y}\r\n" for x, y in [("x", "y"), *points]]
            file_io.write_text(folder / "points.csv", "".join(rows))
        print(f"Wrote {count} samples and grid.png to {folder}")


def _given_conditions(task: Any, request: SampleRequest) -> dict[str, Any]:
    given = {
        "label": [torch.tensor(_class_index(name, task.classes)) for name in request.labels],
        "text": request.prompts,
        "source": [task.spec.preprocess(path) for path in request.images],
    }
    for name, flag in ("text", "--text"), ("source", "--image"):
        if name in task.reads and not given[name]:
            if not task.cfg.DIFFUSION.CONDITION_DROPOUT:
                raise UserError(f"This model needs {flag}: it was never trained without one.")
            if comm.is_main_process():
                print(f"No {flag} was given, so the samples are drawn without that condition.")
    return {name: values for name, values in given.items() if values}


def _conditions(task: Any, given: dict[str, Any], indices: range) -> Batch:
    batch = dict(task.conditions(indices))
    for name, values in given.items():
        chosen = [values[index % len(values)] for index in indices]
        batch[name] = chosen if name == "text" else torch.stack(chosen)
    return batch


def _class_index(name: str, classes: list[str]) -> int:
    numbers = [str(number) for number in range(len(classes))]
    for spellings, wanted in (classes, name), ([c.lower() for c in classes], name.lower()):
        if wanted in spellings:
            return spellings.index(wanted)
    if name in numbers:
        return int(name)
    raise UserError(f"--class: the model has no class {name!r}. {did_you_mean(name, classes)}")
