"""Datasets of images with their conditions: labels, captions and source images."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset, default_collate

from toolkit.data import (
    DATASET_REGISTRY,
    ImageFile,
    ImageFiles,
    ImageSpec,
    find_files,
    find_images,
    index_of,
    pair_by_stem,
    read_item,
)
from toolkit.utils import file_io, seeding

Batch = dict[str, Any]
"""A dict that describes B samples, with any of the keys `image`, `source`, `label` and `text`.

`image` and `source` are (B, C, H, W) in [-1, 1], `label` is (B,), and `text` is B strings.
"""

_MAX_CAPTION_BYTES = 100_000


class Examples(Dataset):
    """Wraps a dataset so that its items are the rows of a `Batch`.

    The dataset's items are images or `(image, label)` pairs. Captions come from its method
    `caption(index)`, or else from its class names. Source images come from `source(index)`.
    """

    def __init__(self, dataset: Any, spec: ImageSpec) -> None:
        self.dataset = dataset
        self.spec = spec
        self.index = index_of(dataset)
        self.classes = self.index.classes

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Batch:
        image, label = read_item(self.dataset, index)
        example: Batch = {"image": self.spec.preprocess(image)}
        if np.ndim(label) == 0:  # It may be a segmentation mask instead.
            example["label"] = int(label)
        if caption := self.index.fact("caption"):
            example["text"] = caption(index)
        elif "label" in example and self.classes:
            example["text"] = self.classes[example["label"]]
        if source := self.index.fact("source"):
            example["source"] = self.spec.preprocess(source(index))
        return example

    def batch(self, indices: Iterable[int]) -> Batch:
        """Collate these examples. Each index seeds its item's random draws."""
        rows = []
        with seeding.isolated_rng():
            for index in indices:
                seeding.seed_host(seeding.derive_seed("example", index))
                rows.append(self[index])
        return default_collate(rows)


@DATASET_REGISTRY.register("captioned_images")
class CaptionedImages(ImageFiles):
    """The images in and below `root`, where the caption of `a/b.png` is the text in `a/b.txt`.

    Args:
        root: The folder of images and caption files.

    Raises:
        UserError: If an image has no caption file.
    """

    def __init__(self, root: Path) -> None:
        super().__init__(find_images(root))
        files = pair_by_stem(self.paths, root, find_files(root, [".txt"]), root, required="caption")
        texts = (file_io.read_text(path, _MAX_CAPTION_BYTES) for path in files.values())
        self.captions = [" ".join(text.split()) for text in texts]

    def caption(self, index: int) -> str:
        """Return the caption of an image, with its whitespace collapsed to single spaces."""
        return self.captions[index]


@DATASET_REGISTRY.register("paired_images")
class PairedImages(ImageFiles):
    """The images in and below `root`, where the source of `root/a/b.png` is `sources/a/b.*`.

    Args:
        root: The folder of target images, which the model learns to generate.
        sources: The folder of images to condition on, in the same layout.

    Raises:
        UserError: If an image does not have exactly one source.
    """

    def __init__(self, root: Path, sources: Path) -> None:
        super().__init__(find_images(root))
        pairs = pair_by_stem(self.paths, root, find_images(sources), sources, required="source")
        self.sources = list(pairs.values())

    def source(self, index: int) -> ImageFile:
        """Return the source image that belongs to an image."""
        return ImageFile(self.sources[index])
