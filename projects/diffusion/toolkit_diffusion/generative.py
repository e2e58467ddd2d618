"""The base class of generative tasks, with reproducible samples, evaluation and the demo grid."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from toolkit.config import CfgNode
from toolkit.data import BatchPlan, align, holds_out, image_eval_batches, index_of
from toolkit.evaluation import collect_metrics
from toolkit.tasks import ImageTask
from toolkit.utils import (
    ArgumentParser,
    SampleRequest,
    UserError,
    comm,
    did_you_mean,
    file_io,
    number,
    pictures,
    seeding,
)

from .data import Batch, Examples
from .demo import DemoGrid
from .metrics.distances import Statistics
from .metrics.evaluator import FidEvaluator
from .metrics.extractors import EXTRACTOR_REGISTRY, Extractor
from .metrics.reference import extract, read_statistics, reference_statistics
from .noise import SampleNoise
from .pictures import POINT_SHAPE, Gallery, to_uint8
from .samplers import Noise

WHOLE_IMAGES = {"mean": 0.5, "std": 0.5, "crop_fraction": 1.0}

Generate = Callable[[Noise, Batch], Tensor]


class GenerativeTask(ImageTask):
    """A base class that gives any sample generator FID, KID, the demo grid and `toolkit sample`.

    A subclass implements `generate`, besides its training.

    Args:
        cfg: The run's config.
        info: Facts about the data. It must hold `in_channels` and `image_size`, and `classes` if
            the samples are conditioned on classes.

    Attributes:
        reads: The keys of a `Batch` that `generate` uses: any of `label`, `text` and `source`.
    """

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        super().__init__(cfg, info)
        self.reads: set[str] = {"label"} if self.classes else set()

    def generate(self, noise: Noise, conditions: Batch) -> Tensor:
        """Generate a batch of samples.

        Args:
            noise: Returns new standard normal noise (B, C, H, W) on each call. All randomness must
                come from it, so that a sample does not depend on its batch.
            conditions: The conditions of the B samples.

        Returns:
            Samples (B, C, H, W) on the scale from -1 to 1. They need not be clipped.
        """
        raise NotImplementedError

    @property
    def classes(self) -> list[str]:
        """The names of the classes that samples are conditioned on, or an empty list."""
        return self.info.get("classes", [])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape (C, H, W) of one sample."""
        return self.info["in_channels"], *self.info["image_size"]

    def configured_preprocessing(self) -> dict[str, Any]:
        """Return the preprocessing that `INPUT` asks for, with whole images scaled to [-1, 1].

        Raises:
            UserError: If `INPUT.MEAN`, `INPUT.STD` or `INPUT.CROP_FRACTION` asks for anything else.
        """
        if not self.needs_data:  # The INPUT keys stay unread, and are reported as such.
            return dict(WHOLE_IMAGES)
        asked = super().configured_preprocessing()
        if any(np.any(np.array(asked.get(key, own)) != own) for key, own in WHOLE_IMAGES.items()):
            raise UserError(
                "Diffusion scales whole images to [-1, 1]. Remove INPUT.MEAN, INPUT.STD and "
                "INPUT.CROP_FRACTION."
            )
        return asked | WHOLE_IMAGES

    @property
    def device(self) -> torch.device:
        """The device that the task's parameters are on."""
        return next(self.parameters()).device

    def example_inputs(self) -> tuple[Any, ...] | None:
        """Return None, because a generator's inputs are not just an image."""
        return None

    def input_images(self, batch: Any) -> Tensor | None:
        """Return None. A subclass can return the images of `batch` instead, for TensorBoard."""
        return None

    def hooks(self) -> list[Any]:
        """Return the hook that draws the demo grid."""
        return [DemoGrid()]

    # Sampling

    def conditions(self, indices: Sequence[int], dataset: Any = None) -> Batch:
        """Return the conditions for the samples whose numbers are `indices`.

        If the task is conditional and `dataset` is given, `examples` takes them from that dataset.
        Otherwise sample i gets class i modulo the number of classes, or nothing without classes.
        """
        if dataset is not None and self.reads:
            return self.examples(indices, dataset)
        return {"label": torch.tensor(indices) % len(self.classes)} if self.classes else {}

    def examples(self, indices: Sequence[int], dataset: Any) -> Batch:
        """Return the items at `indices` in a fixed shuffle of `dataset`. Indices wrap around."""
        order = _shuffled(len(dataset))
        return Examples(dataset, self.spec).batch(order[i % len(order)] for i in indices)

    def samples(
        self,
        indices: range,
        seed: int,
        batch_size: int,
        conditions: Callable[[range], Batch] | None = None,
        generate: Generate | None = None,
    ) -> Iterator[tuple[Batch, Tensor]]:
        """Generate numbered samples, one batch at a time and without gradients.

        Every rank must call this with its own `indices`, and iterate to the end.

        Args:
            indices: The samples' numbers. A sample's noise depends only on its number and `seed`.
            seed: The seed of the noise.
            batch_size: The most samples in one batch.
            conditions: Maps sample numbers to their conditions. The default is `self.conditions`.
            generate: A function to use in place of `self.generate`.

        Yields:
            Each batch's conditions, and its samples (B, C, H, W).
        """
        for part in comm.interruptible(in_batches(indices, batch_size)):
            asked = (conditions or self.conditions)(part)
            with torch.no_grad():
                noise = SampleNoise(seed, part, self.shape, self.device)
                drawn = (generate or self.generate)(noise, asked)
            yield asked, drawn

    def add_sample_flags(self, parser: ArgumentParser) -> None:
        """Declare `--batch-size` of `toolkit sample`, and a flag for each condition in `reads`."""
        parser.add_argument("--batch-size", type=number(int, 1), default=64, help="in each process")
        group = parser.add_argument_group("conditions", "Repeat a flag to cycle through it.")
        add = functools.partial(group.add_argument, action="append")
        if "label" in self.reads:
            add("--class", dest="label", type=self._class_index, help="default: each in turn")
        if "text" in self.reads:
            add("--text", "--prompt", help="a caption")
        if "source" in self.reads:
            add("--image", "--hint", dest="source", type=self.preprocess, help="an image file")

    def _class_index(self, name: str) -> int:
        """Find a class by its name, by its name in another letter case, or by its number."""
        indices = {str(index): index for index in range(len(self.classes))}
        indices |= {each.lower(): index for index, each in enumerate(self.classes)}
        indices |= {each: index for index, each in enumerate(self.classes)}
        index = indices.get(name, indices.get(name.lower()))
        if index is None:
            hint = did_you_mean(name, self.classes)
            raise UserError(f"--class: the model has no class {name!r}. {hint}")
        return index

    def write_samples(self, request: SampleRequest) -> None:
        """Write numbered PNG files (or `points.csv`) and `grid.png`, for `toolkit sample`.

        A sample depends only on the seed and its number, not on its batch or its process.
        """
        folder, count = request.output, request.count or 64
        if folder.is_file():
            raise UserError(f"{folder} exists and is not an empty folder. Choose another --output.")
        given = {
            name: values for name, values in vars(request).items() if name in self.reads and values
        }

        def conditions(indices: range) -> Batch:
            rows = [
                {name: values[i % len(values)] for name, values in given.items()} for i in indices
            ]
            return {**self.conditions(indices), **default_collate(rows)}

        indices, are_points = comm.shard(count), self.shape == POINT_SHAPE
        numbers, gallery = iter(indices), Gallery(indices)
        for _, drawn in self.samples(indices, request.seed, request.batch_size, conditions):
            gallery.add(drawn)
            if not are_points:
                for pixels in to_uint8(drawn):
                    pictures.write_png(folder / f"{next(numbers):06d}.png", pixels)
        gallery.save(folder / "grid.png", len(given.get("label", self.classes)))
        kept = gallery.gather()
        if comm.is_main_process():
            if are_points:
                rows = [f"{x},{y}\r\n" for x, y in [("x", "y"), *kept.flatten(1).tolist()]]
                file_io.write_text(folder / "points.csv", "".join(rows))
            print(f"Wrote {count} samples and grid.png to {folder}")

    # Evaluation

    def build_eval_datasets(self, split: str) -> dict[str, Any]:
        """Return the datasets that samples are compared with, by name.

        If `FID.STATISTICS` is set and `DATASETS.TEST` is empty, the result has one entry, which is
        named after that file and whose dataset is None.

        Raises:
            UserError: If samples need captions or source images, and no dataset gives them, or if
                `FID.STATISTICS` is combined with validation data.
        """
        datasets = super().build_eval_datasets(split)
        if split == "VAL" and self.cfg.FID.STATISTICS and (datasets or holds_out(self.cfg)):
            raise UserError(
                "FID.STATISTICS would stand in for the validation data too, so the test's "
                "reference would choose the best weights. Remove one of the two."
            )
        if split == "TEST" and not datasets and self.cfg.FID.STATISTICS:
            if self.reads - {"label"}:
                raise UserError("Set DATASETS.TEST too: samples take their conditions from it.")
            datasets = {Path(self.cfg.FID.STATISTICS).stem: None}
        if datasets and not self.cfg.TEST.EVALUATORS:
            self._supplied_statistics()  # A mistake in the FID keys should show before training.
        return datasets

    def checked(self, dataset: Any, key: str) -> Any:
        """Return `dataset` with its labels renumbered to match the task's classes.

        Raises:
            UserError: If the dataset lacks a condition of the model. Only training without captions
                or source images can use a stream, or a single image.
        """
        index = index_of(dataset)
        if (key != "DATASETS.TRAIN" or self.reads - {"label"}) and (index.size or 0) < 2:
            raise UserError(f"{key} must be a dataset of two or more images, and not a stream.")
        if "label" in self.reads and not index.classes:
            raise UserError(f"The model is conditioned on classes, but {key} has none.")
        if "text" in self.reads and not (index.fact("caption") or index.classes):
            raise UserError(f"{key} has no captions or classes to encode. Use captioned_images.")
        return align(dataset, self.classes, key)

    def evaluate(
        self, datasets: Mapping[str, Any], plan: BatchPlan, output_dir: Path | None = None
    ) -> dict[str, dict[str, float]]:
        """Return the result of `score` for each dataset, by name."""
        return {name: self.score(name, data, plan, output_dir) for name, data in datasets.items()}

    def score(
        self,
        name: str,
        dataset: Any,
        plan: BatchPlan,
        output_dir: Path | None,
        generate: Generate | None = None,
    ) -> dict[str, float]:
        """Draw `SAMPLING.EVAL_COUNT` samples and score them. Every rank must call this.

        Evaluators receive each batch's conditions as inputs, and its samples as outputs.

        Args:
            name: The dataset's name in the results.
            dataset: The reference images, or None if `FID.STATISTICS` replaces them.
            plan: Gives the batch size and this rank's share of the samples.
            output_dir: If given, the first samples are drawn in `<output_dir>/<name>/samples.png`.
            generate: A function to use in place of `self.generate`.

        Returns:
            The metrics of `TEST.EVALUATORS`, or by default FID and KID.
        """
        if self.cfg.TEST.EVALUATORS:
            evaluators = self.build_evaluators(name, dataset, output_dir)
        else:
            reference = functools.partial(self._reference, dataset, plan)
            extractor = self._extractor.to(self.device)
            evaluators = self._evaluators = [FidEvaluator(extractor, reference, self.classes)]
        for evaluator in evaluators:
            evaluator.reset()
        indices = plan.test_shard(self.cfg.SAMPLING.EVAL_COUNT)
        conditions = functools.partial(self.conditions, dataset=dataset)
        seed, gallery = self.cfg.SAMPLING.EVAL_SEED, Gallery(indices)
        for asked, drawn in self.samples(indices, seed, plan.test_batch_size, conditions, generate):
            for evaluator in evaluators:
                evaluator.process(asked, drawn)
            gallery.add(drawn)
        if output_dir is not None:
            gallery.save(output_dir / name / "samples.png")
        return collect_metrics(evaluators)

    # Unlike an attribute, a cached property does not become a submodule that checkpoints save.
    @functools.cached_property
    def _extractor(self) -> Extractor:
        with seeding.isolated_rng(0):
            extractor = self.build(EXTRACTOR_REGISTRY, self.cfg.FID.EXTRACTOR, "FID.EXTRACTOR")
        return extractor.eval().requires_grad_(False)

    def _probe_extractor(self) -> Tensor:
        """Return the features (1, D) of one fixed image."""
        image = to_uint8(SampleNoise(0, [0], self.shape, self.device)())
        return extract(self._extractor.to(self.device), image)

    def _supplied_statistics(self) -> Statistics | None:
        """Read `FID.STATISTICS`, if that is set, and check that they suit the extractor."""
        width = self._probe_extractor().shape[1]
        if not self.cfg.FID.STATISTICS:
            return None
        statistics = read_statistics(self.cfg.FID.STATISTICS)
        if width != len(statistics.mean):
            raise UserError(
                f"FID.STATISTICS describes {len(statistics.mean)} features, but "
                f"{self._extractor.name} gives {width}. Set FID.EXTRACTOR to the file's extractor."
            )
        return statistics

    def _reference(self, dataset: Any, plan: BatchPlan) -> Statistics:
        def pixels() -> Iterator[Tensor]:
            return (to_uint8(images) for images, _ in image_eval_batches(dataset, plan, self.spec))

        supplied = self._supplied_statistics()
        return supplied or reference_statistics(self._extractor, pixels, self._probe_extractor())


def in_batches(indices: range, size: int) -> list[range]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


@functools.lru_cache(maxsize=4)
def _shuffled(count: int) -> list[int]:
    """Return a fixed shuffle, so that the first items are not all from the first few classes."""
    return torch.randperm(count, generator=seeding.generator("conditions")).tolist()
