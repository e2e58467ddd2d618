"""The reports of the final evaluation: the tuning table and the picture of neighbours."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from toolkit.data import ImageSpec
from toolkit.utils import file_io, pictures, seeding

from .bank import FeatureBank
from .features import Extracted

QUERIES, NEIGHBOURS = 8, 7
_SAME, _OTHER = "#006e3c", "#c81e1e"


def write_tuning(path: Path, table: Tensor) -> None:
    """Write `table`, whose rows are k, temperature, mix and held-out accuracy, as CSV."""
    rows = (f"{k:.0f},{tau:g},{mix:g},{accuracy:.6f}" for k, tau, mix, accuracy in table.tolist())
    file_io.write_text(path, "\n".join(["k,temperature,mix,accuracy", *rows, ""]))


def write_neighbours(
    path: Path,
    bank: FeatureBank,
    train_data: Any,
    dataset: Any,
    features: Extracted,
    spec: ImageSpec,
    classes: Sequence[str],
) -> None:
    """Draw random images of `dataset`, one in each row, beside their nearest training images."""
    order = torch.randperm(len(features.labels), generator=seeding.generator("neighbours"))
    queries = order[:QUERIES]
    found = bank.neighbours(features.vectors[queries], NEIGHBOURS)
    images, captions, colours = [], [], []
    for query, ids in zip(queries.tolist(), found.indices.tolist(), strict=True):
        truth, labels = int(features.labels[query]), bank.labels[ids].tolist()
        images += [dataset[query][0], *(train_data[index][0] for index in ids)]
        captions += [[f"query: {classes[truth]}"], *([classes[label]] for label in labels)]
        colours += ["black", *(_SAME if label == truth else _OTHER for label in labels)]
    tiles = [pictures.thumbnail(spec.preprocess(image), spec.mean, spec.std) for image in images]
    columns = 1 + found.indices.shape[1]
    pictures.write_png(path, pictures.captioned_grid(tiles, captions, columns, colours))
