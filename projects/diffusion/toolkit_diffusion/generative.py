"""The base class of generative tasks, with reproducible samples, evaluation and the demo grid."""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from toolkit.config import CfgNode
from toolkit.data import (
    BatchPlan,
    DatasetLike,
    Datasets,
    MapDataset,
    align,
    holds_out,
    image_eval_batches,
    index_of,
)
from toolkit.engine import HookBase
from toolkit.evaluation import EvaluatorSpecs, collect_metrics
from toolkit.tasks import ImageTask
from toolkit.utils import (
    ArgumentParser,
    Info,
    Results,
    SampleRequest,
    Settings,
    UserError,
    comm,
    did_you_mean,
    file_io,
    number,
    pictures,
    seeding,
)
from toolkit.utils.device import device_of

from .data import Batch, Examples
from .extractors import EXTRACTOR_REGISTRY
from .fid import FidEvaluator
from .noise import Noise, sample_noise
from .pictures import POINT_SHAPE, to_uint8, write_picture

WHOLE_IMAGES = {"mean": 0.5, "std": 0.5, "crop_fraction": 1.0}


class GenerativeTask(ImageTask):
    """A base class that gives any sample generator FID, KID, the demo grid and `toolkit sample`.

    A subclass implements `generate`, besides its training.

    Args:
        cfg: The run's config.
        info: Facts about the data. It must hold `in_channels` and `image_size`, and `classes` if
            the samples are conditioned on classes.

    Attributes:
        classes: The names of the classes that samples are conditioned on, or an empty list.
        shape: The shape (C, H, W) of one sample.
        reads: The keys of a `Batch` that `generate` uses: any of `label`, `text` and `source`.

    Raises:
        UserError: If `INPUT.MEAN`, `INPUT.STD` or `INPUT.CROP_FRACTION` asks for anything but whole
            images that are scaled to [-1, 1].
    """

    def __init__(self, cfg: CfgNode, info: Info) -> None:
        super().__init__(cfg, info)
        if {*self.spec.mean, *self.spec.std} != {0.5} or self.spec.crop_fraction != 1:
            raise UserError(
                "Diffusion scales whole images to [-1, 1]. Remove INPUT.MEAN, INPUT.STD and "
                "INPUT.CROP_FRACTION."
            )
        self.classes: list[str] = info.get("classes", [])
        self.shape = self.spec.in_channels, *self.spec.image_size
        self.reads = {"label"} if self.classes else set()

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

    def configured_preprocessing(self) -> Settings:
        """Return what `INPUT` asks for. By default, whole images are scaled to [-1, 1]."""
        # Without data the INPUT keys stay unread, and are reported as such.
        return WHOLE_IMAGES | (super().configured_preprocessing() if self.needs_data else {})

    @property
    def device(self) -> torch.device:
        """The device that the task's parameters are on."""
        return device_of(self)

    def example_inputs(self) -> tuple[object, ...] | None:
        """Return None, because a generator's inputs are not just an image."""
        return None

    def input_images(self, batch: object) -> Tensor | None:
        """Return None. A subclass can return the images of `batch` instead, for TensorBoard."""
        return None

    def hooks(self) -> list[HookBase]:
        """Return the hook that draws the demo grid."""
        return [DemoGrid()]

    # Sampling

    def examples(self, indices: range, dataset: MapDataset) -> Batch:
        """Return the items at `indices` in a fixed shuffle of `dataset`. Indices wrap around."""
        order = _shuffled(len(dataset))
        return Examples(dataset, self.spec).batch(order[i % len(order)] for i in indices)

    @torch.no_grad()
    def draw_samples(
        self,
        indices: range,
        seed: int,
        batch_size: int,
        dataset: MapDataset | None = None,
        given: Batch | None = None,
        process: Callable[[Batch, Tensor], None] | None = None,
        kept: int = 100,
    ) -> Tensor:
        """Generate numbered samples, one batch at a time. Every rank must call this.

        Args:
            indices: The numbers of this rank's samples. A sample's noise depends only on its number
                and `seed`.
            seed: The seed of the noise.
            batch_size: The most samples in one batch.
            dataset: If the task is conditional, the samples take their conditions from this.
            given: Without a dataset, the samples cycle through these lists of conditions, by their
                keys in a `Batch`. The default for `label` is every class.
            process: A function that is called with each batch's conditions and samples.
            kept: How many images to return. Points in the plane are always all returned.

        Returns:
            The first samples (N, C, H, W) of all ranks, on the CPU.
        """
        cycles = {"label": range(len(self.classes)), **(given or {})}

        def draw(part: range) -> list[Tensor]:
            if dataset is not None and self.reads:
                conditions = self.examples(part, dataset)
            else:
                conditions = {
                    name: default_collate([values[i % len(values)] for i in part])
                    for name, values in cycles.items()
                    if values
                }
            drawn = self.generate(sample_noise(seed, part, self.shape, self.device), conditions)
            if process:
                process(conditions, drawn)
            # A slice would keep the whole batch in memory, so the rows are copied.
            return [drawn if self.shape == POINT_SHAPE else drawn[: max(kept - part[0], 0)].clone()]

        return comm.gather_outputs(draw, in_batches(indices, batch_size))[0]

    def add_sample_flags(self, parser: ArgumentParser) -> None:
        """Declare `--batch-size` of `toolkit sample`, and a flag for each condition in `reads`."""
        parser.add_argument("--batch-size", type=number(int, 1), default=64, help="in each process")
        group = parser.add_argument_group("conditions", "Repeat a flag to cycle through it.")
        add = partial(group.add_argument, action="append")
        if self.classes:
            add("--class", dest="label", type=self._class_index, help="default: each in turn")
        if "text" in self.reads:
            add("--text", "--prompt", help="a caption")
        if "source" in self.reads:
            add("--image", "--hint", dest="source", type=self.preprocess, help="an image file")

    def _class_index(self, name: str) -> int:
        """Find a class by its name, by its name in another letter case, or by its number."""
        if name in self.classes:
            return self.classes.index(name)
        for index, each in enumerate(self.classes):
            if name.lower() in (each.lower(), str(index)):
                return index
        raise UserError(
            f"--class: the model has no class {name!r}. {did_you_mean(name, self.classes)}"
        )

    def write_samples(self, request: SampleRequest) -> None:
        """Write numbered PNG files (or `points.csv`) and `grid.png`, for `toolkit sample`.

        A sample depends only on the seed and its number, not on its batch or its process.
        """
        folder = request.output
        count = request.count or 64
        if folder.is_file():
            raise UserError(f"{folder} exists and is not an empty folder. Choose another --output.")
        given = {name: vars(request)[name] for name in self.reads if vars(request)[name]}
        indices = comm.shard(count)
        are_points = self.shape == POINT_SHAPE
        paths = (folder / f"{index:06d}.png" for index in indices)

        def write(conditions: Batch, drawn: Tensor) -> None:
            if not are_points:
                for pixels in to_uint8(drawn):
                    pictures.write_png(next(paths), pixels)

        first = self.draw_samples(indices, request.seed, request.batch_size, None, given, write)
        write_picture(folder / "grid.png", first, len(given.get("label", self.classes)))
        if comm.is_main_process():
            if are_points:
                rows = "".join(f"{x},{y}\r\n" for x, y in first.flatten(1).tolist())
                file_io.write_text(folder / "points.csv", f"x,y\r\n{rows}")
            print(f"Wrote {count} samples and grid.png to {folder}")

    # Evaluation

    def build_eval_datasets(self, split: str) -> Datasets:
        """Return the datasets that samples are compared with, by name.

        If `FID.STATISTICS` is set and `DATASETS.TEST` is empty, the result has one entry, which is
        named after that file and whose dataset is None.

        Raises:
            UserError: If samples need captions or source images, and no dataset gives them, or if
                `FID.STATISTICS` is combined with validation data.
        """
        datasets = super().build_eval_datasets(split)
        statistics = self.cfg.FID.STATISTICS
        if split == "VAL" and statistics and (datasets or holds_out(self.cfg)):
            raise UserError(
                "FID.STATISTICS would stand in for the validation data too, so the test's "
                "reference would choose the best weights. Remove one of the two."
            )
        if split == "TEST" and not datasets and statistics:
            if self.reads - {"label"}:
                raise UserError("Set DATASETS.TEST too: samples take their conditions from it.")
            datasets = {Path(statistics).stem: None}  # type: ignore[dict-item]
        if datasets and not self.cfg.TEST.EVALUATORS:
            self.default_evaluators()  # A mistake in the FID keys should show before training.
        return datasets

    def checked(self, dataset: DatasetLike, key: str) -> DatasetLike:
        """Return `dataset` with its labels renumbered to match the task's classes.

        Raises:
            UserError: If the dataset lacks a condition of the model. Only training without captions
                or source images can use a stream, or a single image.
        """
        index = index_of(dataset)
        if (key != "DATASETS.TRAIN" or self.reads - {"label"}) and (index.size or 0) < 2:
            raise UserError(f"{key} must be a dataset of two or more images, and not a stream.")
        if self.classes and not index.classes:
            raise UserError(f"The model is conditioned on classes, but {key} has none.")
        if "text" in self.reads and not (index.fact("caption") or index.classes):
            raise UserError(f"{key} has no captions or classes to encode. Use captioned_images.")
        return align(dataset, self.classes, key)

    def evaluate(
        self, datasets: dict[str, Any], plan: BatchPlan, output_dir: Path | None = None
    ) -> Results:
        """Draw `SAMPLING.EVAL_COUNT` samples for each dataset, and score them.

        Evaluators receive each batch's conditions as inputs, and its samples as outputs. Given an
        `output_dir`, the first samples are drawn in its file `<dataset>/samples.png`.
        """

        def process(conditions: Batch, drawn: Tensor) -> None:
            for evaluator in evaluators:
                evaluator.process(conditions, drawn)

        results = {}
        keys = self.cfg.SAMPLING
        indices = plan.test_shard(keys.EVAL_COUNT)
        size = plan.test_batch_size
        for name, dataset in datasets.items():
            evaluators = self.build_evaluators(name, dataset, output_dir)
            for evaluator in evaluators:
                evaluator.reset()
                if isinstance(evaluator, FidEvaluator):
                    evaluator.real_batches = partial(image_eval_batches, dataset, plan, self.spec)
            first = self.draw_samples(indices, keys.EVAL_SEED, size, dataset, process=process)
            if output_dir:
                write_picture(output_dir / name / "samples.png", first)
            results[name] = collect_metrics(evaluators)
        return results

    def default_evaluators(self) -> EvaluatorSpecs:
        """Return the evaluator of FID and KID, as the `FID` keys describe it."""
        return [self._fid]

    @cached_property
    def _fid(self) -> FidEvaluator:
        with seeding.isolated_rng(0):
            extractor = self.build(EXTRACTOR_REGISTRY, self.cfg.FID.EXTRACTOR, "FID.EXTRACTOR")
        probe = sample_noise(0, range(1), self.shape, self.device)()
        return FidEvaluator(extractor.eval(), probe, self.classes, self.cfg.FID.STATISTICS)


class DemoGrid(HookBase):
    """Writes `demo/<step>.png` and the TensorBoard image `demo`, as set by the `DEMO` keys."""

    def after_step(self) -> None:
        trainer = self.trainer
        demo = trainer.cfg.DEMO
        start = trainer.timeline.steps(demo.START, "DEMO.START")
        period = trainer.timeline.period(demo.PERIOD, "DEMO.PERIOD")
        if not (period and trainer.iter + 1 >= start and self.every(period)):
            return
        task: Any = trainer.task
        # Class labels can be enumerated, but captions and source images must come from a dataset.
        dataset = None
        columns = len(task.classes)
        if task.reads - {"label"}:
            dataset = task.checked(trainer.train_dataset, "DATASETS.TRAIN")
            columns = 0
        indices = comm.shard(demo.COUNT)
        size = trainer.plan.test_batch_size
        with trainer.evaluating():
            drawn = task.draw_samples(indices, demo.SEED, size, dataset, kept=demo.COUNT)
        path = trainer.output_dir / f"demo/{trainer.iter:07d}.png"
        trainer.log("demo", write_picture(path, drawn, columns), "image")


def in_batches(indices: range, size: int) -> list[range]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]


@lru_cache(maxsize=4)
def _shuffled(count: int) -> list[int]:
    """Return a fixed shuffle, so that the first items are not all from the first few classes."""
    return torch.randperm(count, generator=seeding.generator("conditions")).tolist()
