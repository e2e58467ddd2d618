"""Scoring a backbone's features with a kNN and a linear probe, and the labelled data for both."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.config import CfgNode
from toolkit.data import BatchPlan, align, describe_images, holds_out, index_of
from toolkit.engine import write_embeddings
from toolkit.modeling import MODEL_REGISTRY, evaluation_mode, model_preprocessing, without_head
from toolkit.tasks import ImageTask
from toolkit.utils import CAVEAT, PredictionRequest, UserError, comm, seeding
from toolkit_knn import FeatureBank

from . import collapse

logger = logging.getLogger(__name__)

_QUERIES = 1024  # This many images are searched between two checks for a stop signal


class ScoredBackbone(ImageTask):
    """The backbone, the data, evaluation and prediction of a self-supervised task.

    `SelfSupervisedTask` adds the training.

    Attributes:
        model: `MODEL` without its head, which maps images to features (N, `width`).
        width: the number of features.
        probe: a linear classifier of the features, or None if the training images have no labels.
        train_data: the training dataset, or None until a loader has been built for it.
    """

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        super().__init__(cfg, info)
        _check_config(cfg)
        # Always build two classes. Initialising a head of another size would consume other random
        # numbers, so the labels would change the run.
        self.model = without_head(self.build(MODEL_REGISTRY, cfg.MODEL, num_classes=2))
        self.width = self.width_at(self.spec.image_size)
        self.classes: list[str] = self.info.get("classes", [])
        self.probe = _linear_probe(self.width, len(self.classes)) if self.classes else None
        self.train_data: Any = None

    def width_at(self, size: tuple[int, int]) -> int:
        """Return the model's number of features for images of this (height, width).

        Raises:
            UserError: if the model does not give one vector for each image.
        """
        with evaluation_mode(self.model, seed=0):
            features = self.model(torch.randn(2, self.spec.in_channels, *size))
        if getattr(features, "ndim", 0) != 2:
            raise UserError(
                "Without its last layer, MODEL must give one vector for each image, not "
                f"{getattr(features, 'shape', type(features).__name__)}. Choose another model, or "
                "give yours a get_classifier() method that returns the layer to remove."
            )
        return int(features.shape[1])

    # Data

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: Any) -> dict[str, Any]:
        info = describe_images(cfg, dataset, model_preprocessing(cfg.MODEL, cfg.INPUT)).to_info()
        classes = _classes_of(dataset)
        return info | ({"classes": classes, "num_classes": len(classes)} if classes else {})

    @functools.cached_property
    def bank_data(self) -> Any:
        """The labelled dataset in which the kNN looks for neighbours, or None if there is none."""
        cfg = self.cfg
        if cfg.BANK.DATASET.NAME:
            seed = seeding.derive_seed(cfg.SEED, "TRAIN")
            with comm.main_process_first(), seeding.isolated_rng(seed):
                dataset = self.build_dataset(cfg, cfg.BANK.DATASET, "BANK.DATASET")
            _require_labels(dataset, "BANK.DATASET")
            return dataset
        if self.classes and cfg.DATASETS.TRAIN:
            return self.checked(self.splits.train, "DATASETS.TRAIN")
        return None

    def build_eval_datasets(self, split: str) -> dict[str, Any]:
        data, bank = self.cfg.DATASETS, self.cfg.BANK.DATASET
        voters = data.TRAIN if self.classes and not bank.NAME else [bank]
        for spec in data[split]:
            if spec in voters:
                raise UserError(
                    f"DATASETS.{split}: {spec.NAME} also fills the kNN's bank, so each image would "
                    "vote for itself. Score other images, or use DATASETS.VAL_FRACTION."
                )
        return super().build_eval_datasets(split)

    def checked(self, dataset: Any, key: str) -> Any:
        if key == "DATASETS.TRAIN":
            return align(dataset, self.classes, key)
        _require_labels(dataset, key)
        if self.cfg.BANK.DATASET.NAME:
            return align(dataset, _classes_of(self.bank_data), key)
        if self.classes and self.cfg.DATASETS.TRAIN:
            return align(dataset, self.classes, key)
        logger.warning(
            "There are no labelled training images, so in %s each image's neighbours are sought "
            "among that dataset's other images. For the usual kNN score, set BANK.DATASET.",
            key,
            extra=CAVEAT,
        )
        return dataset

    # Evaluation and prediction

    def embed(self, images: Tensor) -> Tensor:
        """Return the backbone's float32 features (N, `width`) of normalised images (N, C, H, W)."""
        features: Tensor = self.model(images)
        return features.float()

    def inference(self, batch: tuple[Tensor, Any]) -> Tensor:
        """Return the features of a batch `(images, labels)`."""
        return self.embed(batch[0])

    def predict(self, images: Tensor) -> Tensor:
        """Classify images with the probe, or return their features if there is no probe.

        Args:
            images: preprocessed images (N, C, H, W).

        Returns:
            Probabilities (N, K) for K classes, or features (N, `width`).
        """
        features = self.embed(images)
        return features if self.probe is None else self.probe(features).float().softmax(1)

    def write_predictions(self, request: PredictionRequest) -> None:
        """Write the probe's classes for `toolkit predict`, or else the features.

        Features are written if the output is an `.npz` file, or if the run had no labels.

        Args:
            request: the command's inputs, output and options.
        """
        if self.probe is None or (request.output or "").lower().endswith(".npz"):
            write_embeddings(self, request)
        else:
            super().write_predictions(request)

    def _extract(self, dataset: Any, plan: BatchPlan) -> tuple[Tensor, Tensor]:
        """The features and labels of the images that `plan` covers, on the CPU of every rank."""
        batches = self.build_eval_loader(dataset, plan)
        features, labels = comm.gather_outputs(lambda each: (self.embed(each[0]), each[1]), batches)
        if not features.isfinite().all():
            raise UserError("MODEL gives features that are not finite. Try without SOLVER.AMP.")
        return features, labels

    def _fill_bank(self, dataset: Any, plan: BatchPlan) -> FeatureBank:
        """Encode all of `dataset` into a bank. `TEST.MAX_BATCHES` does not apply to the bank."""
        classes = len(_classes_of(dataset))
        features, labels = self._extract(dataset, dataclasses.replace(plan, max_test_samples=None))
        if labels.ndim != 1 or labels.min() < 0 or labels.max() >= classes:
            raise UserError(f"The kNN's labels must be class indices from 0 to {classes - 1}.")
        bank = FeatureBank(classes, similarity="cosine").to(plan.device)
        bank.fill(features, labels)
        return bank

    def evaluate(
        self, datasets: Mapping[str, Any], plan: BatchPlan, output_dir: Path | None = None
    ) -> dict[str, dict[str, float]]:
        """Score the features of each dataset. Every rank must call this.

        Args:
            datasets: labelled datasets, by name.
            plan: the batch size, the device and the limit on the number of scored images.
            output_dir: not used, since this task writes no files in evaluation.

        Returns:
            For each dataset, `knn_accuracy` as a fraction, `spread`, `dimensions`, `bank_size` and
            `num_samples`. `probe_accuracy` is added if there is a probe for the dataset's classes.

        Raises:
            UserError: if a feature is not finite, or the bank's labels are not class indices.
        """
        shared = None if self.bank_data is None else self._fill_bank(self.bank_data, plan)
        results = {}
        for name, dataset in datasets.items():
            features, labels = self._extract(dataset, plan)
            bank = self._fill_bank(dataset, plan) if shared is None else shared
            metrics = {"knn_accuracy": self._knn_accuracy(bank, features, labels, shared is None)}
            if self.probe is not None and self._probe_knows(dataset):
                guesses = self.probe(features.to(plan.device)).argmax(1).cpu()
                metrics["probe_accuracy"] = float((guesses == labels).double().mean())
            metrics |= collapse.measure(features)
            results[name] = metrics | {"bank_size": bank.size, "num_samples": len(labels)}
        return results

    def _knn_accuracy(
        self, bank: FeatureBank, features: Tensor, labels: Tensor, in_bank: bool
    ) -> float:
        """The kNN's accuracy. With `in_bank`, image i is entry i of the bank, and is left out."""
        rows, keys = comm.shard(len(labels)), self.cfg.BANK

        def guess(ids: Tensor) -> list[Tensor]:
            own = ids.to(bank.mean.device) if in_bank else None
            return [bank(features[ids], keys.K, keys.TEMPERATURE, own).argmax(1)]

        (guesses,) = comm.gather_outputs(guess, torch.arange(rows.start, rows.stop).split(_QUERIES))
        return float((guesses == labels).double().mean())

    def _probe_knows(self, dataset: Any) -> bool:
        """Whether the probe was trained on these classes. Bare weights come without a probe."""
        probe: Any = self.probe
        is_trained = self.train_data is not None or bool(probe[0].num_batches_tracked)
        return is_trained and _classes_of(dataset) == self.classes

    def lower_is_better(self, metric: str) -> bool:
        return False


def _linear_probe(width: int, classes: int) -> nn.Sequential:
    """A linear layer on standardised features, so that one learning rate suits every backbone."""
    with seeding.isolated_rng():
        linear = nn.Linear(width, classes)
    nn.init.zeros_(linear.weight)
    nn.init.zeros_(linear.bias)
    return nn.Sequential(nn.BatchNorm1d(width, affine=False), linear)


def _classes_of(dataset: Any) -> list[str]:
    """The class names, or none if there is only one, as in a folder with a single subfolder."""
    classes = index_of(dataset).classes
    return classes if len(classes) > 1 else []


def _require_labels(dataset: Any, key: str) -> None:
    if not _classes_of(dataset):
        raise UserError(
            f"{key} has no labels for the kNN. A folder needs a subfolder for each of two or more "
            "classes, and a dataset their names as `classes`. To train without any labels, set "
            "only DATASETS.TRAIN."
        )


def _check_config(cfg: CfgNode) -> None:
    if cfg.TEST.EVALUATORS:
        raise UserError("A self-supervised task has its own metrics. Remove TEST.EVALUATORS.")
    if cfg.BANK.DATASET in cfg.DATASETS.TRAIN and holds_out(cfg):
        raise UserError(
            "BANK.DATASET would have the images that are held out for validation. Leave it "
            "empty, so that the rest of DATASETS.TRAIN votes."
        )
