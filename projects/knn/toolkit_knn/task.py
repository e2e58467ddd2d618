"""The `knn` task: a classifier with a feature bank beside it."""

import copy
import textwrap
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from toolkit.config import CfgNode
from toolkit.data import (
    BatchMix,
    BatchPlan,
    DatasetLike,
    Datasets,
    MapDataset,
    MapLoader,
    TrainLoader,
    building_data,
    index_of,
    is_map_dataset,
    select,
)
from toolkit.engine import HookBase
from toolkit.evaluation import Evaluator, collect_metrics
from toolkit.modeling import forward_features, get_head
from toolkit.solver import OptimizerSpec
from toolkit.tasks import TASK_REGISTRY, ClassificationTask, Phase
from toolkit.utils import (
    Info,
    Metrics,
    Results,
    UserError,
    comm,
    digest,
    events,
    file_io,
    logger,
    seeding,
)

from .bank import FeatureBank
from .config import check_config
from .features import Extracted, Extractor, check_head, unlimited
from .losses import KnnWeightedLoss
from .report import write_reports, write_tuning
from .search import over_rows
from .training import BankBuilder, IdleLoader, LoaderWithIds
from .tuning import candidate_ks, tune

# This floor keeps the reported loss finite when no neighbour has the true label.
_LEAST_PROBABILITY = 1e-12


@TASK_REGISTRY.register("knn")
class KnnTask(ClassificationTask):
    """Mixes a classifier's prediction with the vote of the nearest training images.

    With `KNN.TRAIN_TYPE linear`, a training batch is `(embeddings, labels)`, and a kNN-weighted
    loss adds each sample's support (see `KnnWeightedLoss`). With `finetune`, a batch is
    `(images, targets)`, and a kNN-weighted loss adds each image's index in the dataset.

    Args:
        cfg: The run's config.
        info: Facts about the training data, as `describe` returns them.

    Attributes:
        bank: The training set's features under the weights that were last evaluated. Its `notes`
            hold the tuned settings, `alone` and `joint`, and digests of the weights and data from
            which the bank and the settings were computed.
        epoch_bank: A copy of `bank` from the start of the epoch, which a kNN-weighted loss uses. It
            is separate so that an evaluation within an epoch does not change the training.
        table: The samples that `linear` trains on. A hook fills it when the steps begin.
        has_images: False if the data consists of features, which are neither cached nor drawn.

    Raises:
        UserError: If the `KNN` keys conflict with the rest of the config, or if the model's last
            layer does not map one vector per image to the logits.
    """

    has_images = True

    def __init__(self, cfg: CfgNode, info: Info) -> None:
        super().__init__(cfg, info)
        keys = cfg.KNN
        num_classes = info["num_classes"]
        check_config(cfg, self.has_images)
        check_head(self.model, self.spec, num_classes)
        self.train_type = keys.TRAIN_TYPE
        is_weighted = isinstance(self.criterion.function, KnnWeightedLoss)
        self.loss_uses_knn = is_weighted and self.train_type != "knn"
        self.bank = FeatureBank(num_classes, keys.CENTER, keys.SIMILARITY)
        self.epoch_bank = copy.deepcopy(self.bank)
        self.table = TensorDataset(torch.empty(0))
        folder = Path(keys.CACHE_DIR or file_io.cache_dir() / "knn")
        is_cached = keys.CACHE and self.has_images and self.train_type != "finetune"
        self.extract = Extractor(
            self.model,
            self.spec,
            keys.POOL,
            self.build_eval_loader,
            folder if is_cached else None,
            self.offers_channels_last,
        )
        self._fits_weights = False
        if self.train_type != "finetune":
            self.model.requires_grad_(False)
            get_head(self.model).requires_grad_(self.train_type == "linear")

    # Data

    @classmethod
    def read_dataset(cls, cfg: CfgNode, spec: CfgNode, key: str) -> DatasetLike:
        """Return one entry of `DATASETS.*` in full, before `KNN.PER_CLASS` is applied."""
        if spec.NAME.lower().endswith(".npz"):
            raise UserError(f"{key}: for stored features, use the recipe knn/features.")
        return super().build_dataset(cfg, spec, key)

    @classmethod
    def build_dataset(cls, cfg: CfgNode, spec: CfgNode, key: str) -> DatasetLike:
        """Return one entry of `DATASETS.*`, with training data cut down to `KNN.PER_CLASS`.

        For a given `DATASETS.SPLIT_SEED`, a larger count keeps a superset of the images.

        Raises:
            UserError: If the dataset is a stream, or is to be cut down and lists no labels.
        """
        dataset = cls.read_dataset(cfg, spec, key)
        if not is_map_dataset(dataset):
            raise UserError(
                f"{key}: the knn task finds images by index, so it cannot use a stream."
            )
        if key != "DATASETS.TRAIN" or not cfg.KNN.PER_CLASS:
            return dataset
        labels = index_of(dataset).labels
        if labels is None:
            raise UserError(
                f"KNN.PER_CLASS cannot pick from a {type(dataset).__name__}. It needs a folder, a "
                "CSV file, or a dataset with `labels`."
            )
        generator = seeding.generator(cfg.DATASETS.SPLIT_SEED, "per class")
        order = torch.randperm(len(labels), generator=generator).numpy()
        shuffled = labels[order]
        kept = [order[shuffled == label][: cfg.KNN.PER_CLASS] for label in np.unique(labels)]
        return select(dataset, np.sort(np.concatenate(kept)))

    def build_eval_datasets(self, split: str) -> Datasets:
        """Return a split's datasets by name, and remember those of `VAL` for tuning."""
        datasets = super().build_eval_datasets(split)
        if split == "VAL" and datasets:
            self.held_out = list(datasets.values())
        return datasets

    @cached_property
    def train_data(self) -> Any:
        """The training set, which fills the bank."""
        return self.checked(self.splits.train, "DATASETS.TRAIN")

    @cached_property
    def held_out(self) -> list[Any]:
        """The validation sets, on which the kNN is tuned."""
        if self.splits.held_out is not None:
            return [self.checked(self.splits.held_out, "DATASETS.TRAIN")]
        with building_data(self.cfg, "VAL"):
            return list(self.build_eval_datasets("VAL").values())

    def build_train_loader(self, dataset: DatasetLike, plan: BatchPlan) -> TrainLoader:
        """Return the loader that suits `KNN.TRAIN_TYPE`.

        Raises:
            UserError: If a kNN-weighted loss is combined with image mixing or `dual_cutout`.
        """
        self.train_data = dataset = self.checked(dataset, "DATASETS.TRAIN")
        counts = zip(self.info["classes"], self.info.get("class_counts", ()), strict=False)
        lonely = ", ".join(name for name, count in counts if count == 1)
        if lonely and self.loss_uses_knn:
            logger.warning(
                f"Classes with one training image: {textwrap.shorten(lonely, 200)}. No neighbour "
                "can vote for such an image, so the loss gives it the greatest weight."
            )
        if self.train_type == "knn":
            return IdleLoader(plan)
        if self.train_type == "linear":
            return MapLoader(self.table, plan, self.build_sampler(dataset))
        loader: Any = super().build_train_loader(dataset, plan)
        if not self.loss_uses_knn:
            return loader
        pipeline = loader.pipeline
        if pipeline.dual_cutout or any(isinstance(each, BatchMix) for each in pipeline.transforms):
            raise UserError(
                f"LOSS {self.cfg.LOSS.NAME} needs one image and one label for each sample. Remove "
                "mixing and dual_cutout from INPUT.AUGMENTATIONS, or use cross_entropy."
            )
        return LoaderWithIds(loader)

    def input_images(self, batch: Sequence[Tensor]) -> Tensor | None:
        """Return a batch's images (N, C, H, W) for TensorBoard, or None unless fine-tuning."""
        return super().input_images(batch) if self.train_type == "finetune" else None

    # Training

    def hooks(self) -> list[HookBase]:
        """Return the hook that builds the bank before training and between epochs."""
        return [BankBuilder()]

    def optimizer_specs(self) -> dict[str, OptimizerSpec]:
        """Return the model's optimizer, or none if `KNN.TRAIN_TYPE` is `knn`."""
        return {} if self.train_type == "knn" else super().optimizer_specs()

    def phases(self) -> list[Phase]:
        """Return the training phase, or none if `KNN.TRAIN_TYPE` is `knn`."""
        return [] if self.train_type == "knn" else super().phases()

    def loss(self, batch: Sequence[Tensor]) -> Tensor | Mapping[str, Tensor]:
        """Return `LOSS` for a batch in one of the forms that the class describes."""
        inputs, targets, *extra = batch
        if self.train_type == "linear":
            logits = get_head(self.model)(inputs)
        elif self.loss_uses_knn:
            found = forward_features(self.model, inputs)
            logits = found.logits
            extra = [self.support(found.pooled(self.cfg.KNN.POOL), targets, *extra)]
        else:
            return super().loss((inputs, targets))
        self.outputs = logits.detach()
        events.log("train_accuracy", (logits.argmax(1) == targets).float().mean())
        return self.criterion(logits, targets, *extra)

    def support(self, vectors: Tensor, labels: Tensor, ids: Tensor) -> Tensor:
        """Return the probability that the other training images give to each sample's label."""
        k, temperature, _ = self.epoch_bank.notes["alone"]
        votes = self.epoch_bank(vectors, k, temperature, ids)
        return votes.gather(1, labels[:, None].to(votes.device))[:, 0]

    # The bank

    def begin_epoch(self, plan: BatchPlan) -> None:
        """Bring the bank up to date, and let the loss use it until the next call."""
        self.refresh(plan)
        if self.loss_uses_knn:
            self.epoch_bank.load_state_dict(self.bank.state_dict())

    def refresh(self, plan: BatchPlan) -> None:
        """Rebuild or retune the bank if the weights, the data or the `KNN` keys have changed."""
        bank = self.bank
        keys = self.cfg.KNN
        whole = unlimited(plan)
        source = self.extract.key(self.train_data, whole), bank.center
        # The first entry is a part of the digest, because a trial evaluation puts the old entries
        # back when it ends, but leaves the notes.
        if bank.notes.get("filled_from") != digest(source, bank.entries[:1]):
            vectors, _, labels = self.extract(self.train_data, whole)
            bank.fill(vectors, labels)
            bank.notes = {"filled_from": digest(source, bank.entries[:1])}
        ks = candidate_ks(keys.K, bank.size, bank.num_classes)
        grid = ks, keys.TEMPERATURE, [1.0] if self.train_type == "knn" else keys.MIX
        weights = self._digests()
        held_out = [self.extract.key(dataset, plan) for dataset in self.held_out]
        tuned_on = digest(grid, bank.similarity, weights, held_out)
        if bank.notes.get("tuned_on") == tuned_on:
            return
        if held_out:
            parts = [self.extract(dataset, plan) for dataset in self.held_out]
            vectors, embeddings, labels = map(torch.cat, zip(*parts, strict=True))
            bank.notes |= tune(bank, vectors, self._head_logits(embeddings), labels, grid)
        else:
            bank.notes["alone"] = bank.notes["joint"] = [values[0] for values in grid]
        bank.notes |= weights | {"tuned_on": tuned_on}

    def _digests(self) -> dict[str, str]:
        head = digest(*get_head(self.model).state_dict().values())
        return {"backbone": self.extract.backbone_digest(), "head": head}

    def _check_bank(self) -> None:
        if not self._digests().items() <= self.bank.notes.items():
            raise UserError(
                "The checkpoint has no feature bank, or one that was made or tuned with other "
                "weights or preprocessing. Use a knn run's model_best.pth or model_final.pth with "
                "its own INPUT, KNN.POOL and MODEL.WEIGHTS_KIND, or evaluate with DATASETS.TRAIN."
            )

    def _head_logits(self, embeddings: Tensor) -> Tensor:
        return get_head(self.model)(embeddings.to(self.bank.mean)).float()

    def _joint(self, logits: Tensor, found: Sequence[Tensor]) -> Tensor:
        """Return the log-probabilities of the classifier mixed with the neighbours `found`."""
        k, temperature, mix = self.bank.notes["joint"]
        joint = logits.float().softmax(1).lerp(self.bank.vote(found, k, temperature), mix)
        return joint.clamp_min(_LEAST_PROBABILITY).log()

    # Evaluation and prediction

    def has_evaluation(self, datasets: Datasets) -> bool:
        """Return True, because the last evaluation puts the bank in the final checkpoint."""
        return True

    def evaluate(
        self,
        datasets: dict[str, MapDataset],  # type: ignore[override]
        plan: BatchPlan,
        output_dir: Path | None = None,
    ) -> Results:
        """Score the joint prediction, after refreshing the bank if there is training data.

        Evaluators receive `(None, labels)` as their inputs, because scoring works on features.

        Returns:
            The metrics of each dataset: those of the evaluators, `knn_accuracy`, the tuned settings
            and, unless `KNN.TRAIN_TYPE` is `knn`, `classifier_accuracy`.

        Raises:
            UserError: If there is no training data, and the stored bank is missing or stale.
        """
        if self.cfg.DATASETS.TRAIN:
            self.refresh(plan)
        else:
            self._check_bank()
        results = {}
        for name, dataset in datasets.items():
            evaluators = self.build_evaluators(name, dataset, output_dir)
            results[name] = self._score(self.extract(dataset, plan), evaluators)
            if output_dir and self.cfg.DATASETS.TRAIN and self.has_images:
                write_reports(self, dataset, plan, output_dir / name)
        if output_dir and comm.is_main_process() and "table" in self.bank.notes:
            write_tuning(output_dir / "tuning.csv", self.bank.notes["table"])
        return results

    def _score(self, features: Extracted, evaluators: list[Evaluator]) -> Metrics:
        bank = self.bank
        k, temperature, _ = bank.notes["alone"]
        joint = bank.notes["joint"]
        for evaluator in evaluators:
            evaluator.reset()

        def process(rows: Tensor) -> list[Tensor]:
            logits = self._head_logits(features.embeddings[rows])
            labels = features.labels[rows].to(logits.device)
            found = bank.neighbours(features.vectors[rows], max(k, joint[0]))
            for evaluator in evaluators:
                evaluator.process((None, labels), self._joint(logits, found))
            votes = bank.vote(found, k, temperature)
            return [each.argmax(1) == labels for each in (logits, votes)]

        hits = over_rows(process, len(features.labels))
        classifier, knn = (float(each.double().mean()) for each in hits)
        metrics = collect_metrics(evaluators)
        metrics.update(knn_accuracy=knn, knn_k=k, knn_temperature=temperature)
        if self.train_type != "knn":
            metrics["classifier_accuracy"] = classifier
            metrics["joint_k"], metrics["joint_temperature"], metrics["joint_mix"] = joint
        return metrics

    def lower_is_better(self, metric: str) -> bool | None:
        """Also know the accuracies of the two parts."""
        is_own = metric in ("knn_accuracy", "classifier_accuracy")
        return False if is_own else super().lower_is_better(metric)

    def inference(self, batch: tuple[Tensor, object]) -> Tensor:
        """Return the log-probabilities (N, classes) of the joint prediction.

        Raises:
            UserError: If the bank is missing, or was built with other weights or preprocessing.
        """
        if not (self._fits_weights or torch.compiler.is_exporting()):
            self._check_bank()
            self._fits_weights = True
        features = forward_features(self.model, batch[0])
        k = self.bank.notes["joint"][0]
        found = self.bank.neighbours(features.pooled(self.cfg.KNN.POOL), k)
        return self._joint(features.logits, found)

    def predict(self, images: Tensor) -> Tensor:
        """Return the joint probabilities (N, classes) of preprocessed images (N, C, H, W)."""
        # Export refuses a `predict` that a class with its own `inference` only inherits.
        return super().predict(images)
