"""What every task that draws samples shares: numbered samples, their evaluation, the demo grid."""

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from toolkit.config import CfgNode
from toolkit.data import BatchPlan, image_eval_batches, match_classes
from toolkit.evaluation import collect_metrics
from toolkit.tasks import ImageTask
from toolkit.utils import SampleRequest, UserError, comm, seeding

from .data import Batch, Examples
from .demo import DemoGrid
from .metrics import (
    EXTRACTOR_REGISTRY,
    Extractor,
    FidEvaluator,
    Statistics,
    read_statistics,
    reference_statistics,
)
from .noise import SampleNoise
from .pictures import Gallery, to_uint8
from .sample_files import write_samples
from .samplers import Noise

logger = logging.getLogger(__name__)

WHOLE_IMAGES = {"mean": 0.5, "std": 0.5, "crop_fraction": 1.0}

Generate = Callable[[Noise, Batch], Tensor]


class GenerativeTask(ImageTask):
    """A task with `generate`. It gets FID and KID, the demo grid and `toolkit sample`.

    `info` must hold `in_channels` and `image_size` and, if samples have classes, `classes`.

    Attributes:
        reads: the entries of a `Batch` that `generate` uses.
    """

    held_out_name = "val"

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        super().__init__(cfg, info)
        self.reads: set[str] = {"label"} if self.classes else set()
        # In a dict, since an attribute would make the extractor a part of every checkpoint.
        self._extractors: dict[str, Extractor] = {}
        self._supplied: Statistics | None = None

    def generate(self, noise: Noise, conditions: Batch) -> Tensor:
        """A batch of samples in [-1, 1], unclipped. All randomness must come from `noise`."""
        raise NotImplementedError

    @property
    def classes(self) -> list[str]:
        return self.info.get("classes", [])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info["in_channels"], *self.info["image_size"]

    def configured_preprocessing(self) -> dict[str, Any]:
        asked = super().configured_preprocessing()
        if asked and not self.needs_data:
            logger.warning("The INPUT keys have no effect: %s reads no images.", self.cfg.TASK.NAME)
            return dict(WHOLE_IMAGES)
        if any(np.any(np.array(asked.get(key, own)) != own) for key, own in WHOLE_IMAGES.items()):
            raise UserError(
                "Diffusion scales whole images to [-1, 1]. Remove INPUT.MEAN, INPUT.STD and "
                "INPUT.CROP_FRACTION."
            )
        return asked | WHOLE_IMAGES

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def example_inputs(self) -> tuple[Any, ...] | None:
        return None  # what a generator takes is no image

    def input_images(self, batch: Any) -> Tensor | None:
        return None

    def hooks(self) -> list[Any]:
        return [DemoGrid()]

    # Sampling

    def conditions(self, indices: Sequence[int], dataset: Any = None) -> Batch:
        """What the numbered samples show: a shuffled dataset's items, or each class in turn."""
        if dataset is not None and self.reads:
            return self.examples(indices, dataset)
        return {"label": torch.tensor(indices) % len(self.classes)} if self.classes else {}

    def examples(self, indices: Sequence[int], dataset: Any) -> Batch:
        """The items with these numbers in a fixed shuffle of `dataset`, which wraps around."""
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
        """The conditions and the samples with these numbers, batch by batch.

        All ranks must iterate to the end, each over its own numbers.
        """
        for start in comm.interruptible(range(0, len(indices), batch_size)):
            part = indices[start : start + batch_size]
            asked = (conditions or self.conditions)(part)
            with torch.no_grad():
                noise = SampleNoise(seed, part, self.shape, self.device)
                drawn = (generate or self.generate)(noise, asked)
            yield asked, drawn

    def write_samples(self, request: SampleRequest) -> None:
        write_samples(self, request)

    # Evaluation

    def build_eval_datasets(self, split: str) -> dict[str, Any]:
        """The reference sets. Supplied statistics stand for one, whose dataset is None."""
        datasets = super().build_eval_datasets(split)
        for dataset in datasets.values():
            require_indexed(dataset, f"DATASETS.{split}")
        if split == "TEST" and not datasets and self.cfg.FID.STATISTICS:
            if self.reads - {"label"}:
                raise UserError("Set DATASETS.TEST too: samples take their conditions from it.")
            datasets = {Path(self.cfg.FID.STATISTICS).stem: None}
        if datasets and not self.cfg.TEST.EVALUATORS:
            self._extractor()  # so that a mistake in FID shows before training, not after
        return datasets

    def checked(self, dataset: Any, key: str, indexed: bool = False) -> Any:
        """`dataset` with its labels numbered as the task's. One that does not fit is refused."""
        if indexed:
            require_indexed(dataset, key)
        if "label" in self.reads and not getattr(dataset, "classes", None):
            raise UserError(f"The model is conditioned on classes, but {key} has none.")
        return match_classes(dataset, self.classes, key) if "label" in self.reads else dataset

    def evaluate(
        self, datasets: Mapping[str, Any], plan: BatchPlan, output_dir: Path | None = None
    ) -> dict[str, dict[str, float]]:
        return {name: self.score(name, data, plan, output_dir) for name, data in datasets.items()}

    def score(
        self,
        name: str,
        dataset: Any,
        plan: BatchPlan,
        output_dir: Path | None,
        generate: Generate | None = None,
    ) -> dict[str, float]:
        """Draw `SAMPLING.EVAL_COUNT` samples; evaluators get `(conditions, samples)`.

        With `output_dir`, the first samples are pictured in `<name>/samples.png`.
        """
        if self.cfg.TEST.EVALUATORS:
            evaluators = self.build_evaluators(name, dataset, output_dir)
        else:
            reference = functools.partial(self._reference, dataset, plan)
            extractor = self._extractor().to(self.device)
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

    def _extractor(self) -> Extractor:
        if not self._extractors:
            with seeding.isolated_rng(0):
                extractor = self.build(EXTRACTOR_REGISTRY, self.cfg.FID.EXTRACTOR, "FID.EXTRACTOR")
            self._extractors["fid"] = extractor.eval().requires_grad_(False).to(self.device)
            if self.cfg.FID.STATISTICS:
                self._supplied = self._supplied_statistics(extractor)
        return self._extractors["fid"]

    def _supplied_statistics(self, extractor: Extractor) -> Statistics:
        statistics = read_statistics(self.cfg.FID.STATISTICS)
        blank = torch.zeros(1, *self.shape, dtype=torch.uint8, device=self.device)
        if (width := extractor(blank).shape[1]) != len(statistics.mean):
            raise UserError(
                f"FID.STATISTICS describes {len(statistics.mean)} features, but {extractor.name} "
                f"gives {width}. Set FID.EXTRACTOR to the one that made the file."
            )
        return statistics

    def _reference(self, dataset: Any, plan: BatchPlan) -> Statistics:
        def pixels() -> Iterator[Tensor]:
            return (to_uint8(images) for images, _ in image_eval_batches(dataset, plan, self.spec))

        return self._supplied or reference_statistics(self._extractor(), pixels)


def require_indexed(dataset: Any, key: str) -> None:
    if isinstance(dataset, IterableDataset) or len(dataset) < 2:
        raise UserError(f"{key} must be a dataset of two or more images, and not a stream.")


@functools.lru_cache(maxsize=4)
def _shuffled(count: int) -> list[int]:
    """A fixed order of a dataset, in which a prefix is not just the first few classes."""
    return torch.randperm(count, generator=seeding.generator("conditions")).tolist()
