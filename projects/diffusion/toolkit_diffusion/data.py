"""Datasets of images with their conditions: labels, captions and source images."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import Dataset, default_collate

from toolkit.data import DATASET_REGISTRY, ImageFile, ImageFiles, ImageSpec, find_images, read_image
from toolkit.utils import UserError, file_io, seeding

Batch = Mapping[str, Any]
"""A dict that describes B samples, with any of the keys `image`, `source`, `label` and `text`.

`image` and `source` are (B, C, H, W) in [-1, 1], `label` is (B,), and `text` is B strings.
"""

MAX_CAPTION_BYTES = 100_000
_MEASURED_IMAGES = 512


class Examples(Dataset):
    """Wraps a dataset so that its items are the rows of a `Batch`.

    The dataset's items are images or `(image, label)` pairs. Captions come from its method
    `caption(index)`, or else from its class names. Source images come from `source(index)`.
    """

    def __init__(self, dataset: Any, spec: ImageSpec) -> None:
        self.dataset, self.spec = dataset, spec

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = self._item(index)
        image, label = item if isinstance(item, tuple | list) else (item, -1)
        example: dict[str, Any] = {"image": self.spec.preprocess(image)}
        if np.ndim(label) == 0:  # not a segmentation mask
            example["label"] = int(label)
        if hasattr(self.dataset, "caption"):
            example["text"] = self.dataset.caption(index)
        elif "label" in example and (classes := getattr(self.dataset, "classes", None)):
            example["text"] = str(classes[example["label"]])
        if hasattr(self.dataset, "source"):
            example["source"] = self.spec.preprocess(self.dataset.source(index))
        return example

    def _item(self, index: int) -> Any:
        files = self.dataset
        # ImageFiles decodes its items to 8 bits, so give the spec the file to decode.
        if type(files) is ImageFiles and not self.spec.is_for_photos:
            return ImageFile(files.paths[index]), files.target(index)
        return self.dataset[index]

    def batch(self, indices: Iterable[int]) -> Batch:
        """Collate these examples. Indices wrap around, and each seeds its item's random draws."""
        rows = []
        with seeding.isolated_rng():
            for index in indices:
                seeding.seed_host(seeding.derive_seed("example", index))
                rows.append(self[index % len(self)])
        return default_collate(rows)

    def pixel_std(self) -> float:
        """The standard deviation of the pixels of some evenly spaced images."""
        indices = np.unique(np.linspace(0, len(self) - 1, _MEASURED_IMAGES).astype(int))
        return round(float(self.batch(indices.tolist())["image"].numpy().std(dtype=float)), 4)


def is_annotated(dataset: Any) -> bool:
    return hasattr(dataset, "caption") or hasattr(dataset, "source")


class AnnotatedImages(Dataset):
    """Unlabelled image files, to which a subclass adds `caption` or `source`."""

    def __init__(self, root: Path) -> None:
        self.paths = find_images(root)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return read_image(self.paths[index]), -1


@DATASET_REGISTRY.register(name="captioned_images")
class CaptionedImages(AnnotatedImages):
    """The images in and below `root`, where the caption of `a/b.png` is the text in `a/b.txt`.

    Args:
        root: The folder of images and caption files.

    Raises:
        UserError: If an image has no caption file.
    """

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.captions = [_read_caption(Path(path)) for path in self.paths]

    def caption(self, index: int) -> str:
        """Return the caption of an image, with its whitespace collapsed to single spaces."""
        return self.captions[index]


@DATASET_REGISTRY.register(name="paired_images")
class PairedImages(AnnotatedImages):
    """The images in and below `root`, where the source of `root/a/b.png` is `sources/a/b.*`.

    Args:
        root: The folder of target images, which the model learns to generate.
        sources: The folder of images to condition on, in the same layout.

    Raises:
        UserError: If an image does not have exactly one source.
    """

    def __init__(self, root: Path, sources: Path) -> None:
        super().__init__(root)
        found = defaultdict(list)
        for path in find_images(sources):
            found[_relative_stem(path, sources)].append(path)
        self.sources = []
        for path in self.paths:
            stem = _relative_stem(path, root)
            if len(found[stem]) != 1:
                raise UserError(
                    f"{path} needs one source image, {sources / stem}.*, but there are "
                    f"{len(found[stem])}."
                )
            self.sources.append(found[stem][0])

    def source(self, index: int) -> Image.Image:
        """Return the source image that belongs to an image."""
        return read_image(self.sources[index])


def _read_caption(image: Path) -> str:
    for suffix in ".txt", ".TXT":
        if image.with_suffix(suffix).is_file():
            return " ".join(file_io.read_text(image.with_suffix(suffix), MAX_CAPTION_BYTES).split())
    raise UserError(f"{image} has no caption. Write one in {image.with_suffix('.txt').name}.")


def _relative_stem(path: str, root: Path) -> Path:
    return Path(path).relative_to(root).with_suffix("")
