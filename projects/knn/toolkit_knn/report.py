"""The reports of the final evaluation: the tuning table, the neighbours and the features."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from toolkit.data import BatchPlan, MapDataset
from toolkit.utils import comm, file_io, pictures, seeding

from .features import unlimited

if TYPE_CHECKING:
    from .task import KnnTask

_QUERIES = 8
_NEIGHBOURS = 7
_SAME = "#006e3c"
_OTHER = "#c81e1e"


def write_tuning(path: Path, table: Tensor) -> None:
    """Write `table`, whose rows are k, temperature, mix and held-out accuracy, as CSV."""
    with file_io.atomic_write(path) as file:
        np.savetxt(file, table, "%d,%g,%g,%.6f", header="k,temperature,mix,accuracy", comments="")


def write_reports(task: "KnnTask", dataset: MapDataset, plan: BatchPlan, folder: Path) -> None:
    """Write `neighbours.png`, and `features.npz` if it is wanted. Every rank must call this."""
    scored = task.extract(dataset, plan)
    classes = task.info["classes"]
    spec = task.spec
    labelled = []
    if task.cfg.KNN.SAVE_FEATURES and id(dataset) not in map(id, task.held_out):
        labelled = [
            task.extract(part, unlimited(plan)) for part in (task.train_data, *task.held_out)
        ]
    if not comm.is_main_process():
        return
    if labelled:
        with file_io.atomic_write(folder / "features.npz") as file:
            np.savez(
                file,
                X_train=torch.cat([part.embeddings for part in labelled]),
                y_train=torch.cat([part.labels for part in labelled]),
                X_test=scored.embeddings,
                y_test=scored.labels,
                classes=classes,
            )
    # Each row of the picture shows a random image beside its nearest training images.
    queries = torch.randperm(len(scored.labels), generator=seeding.generator("neighbours"))
    _, nearest = task.bank.neighbours(scored.vectors[queries[:_QUERIES]], _NEIGHBOURS)
    samples = []
    captions = []
    colours = []
    for query, ids in zip(queries.tolist(), nearest.tolist(), strict=False):
        truth = scored.labels[query]
        labels = task.bank.labels[ids].tolist()
        samples += [dataset[query]] + [task.train_data[index] for index in ids]
        captions += [[f"query: {classes[truth]}"]] + [[classes[label]] for label in labels]
        colours += ["black"] + [_SAME if label == truth else _OTHER for label in labels]
    tiles = [pictures.thumbnail(spec.preprocess(each[0]), spec.mean, spec.std) for each in samples]
    sheet = pictures.captioned_grid(tiles, captions, 1 + len(ids), colours)
    pictures.write_png(folder / "neighbours.png", sheet)
