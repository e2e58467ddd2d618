"""The `knn` task, and how it trains for each `KNN.TRAIN_TYPE`."""

import logging
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from toolkit.config import CfgNode
from toolkit.data import BatchMix, BatchPlan, TrainLoader
from toolkit.modeling import forward_features, get_head
from toolkit.solver import OptimizerSpec
from toolkit.tasks import TASK_REGISTRY, Phase
from toolkit.utils import UserError, comm, events

from .bank import FeatureBank
from .data import IdleLoader, LoaderWithIds, TableLoader
from .hooks import BankBuilder
from .joint import JointClassifier, unlimited
from .losses import KnnWeightedLoss
from .search import QUERY_CHUNK

logger = logging.getLogger(__name__)


@TASK_REGISTRY.register(name="knn")
class KnnTask(JointClassifier):
    """Mixes a classifier's prediction with the vote of the nearest training images.

    With `KNN.TRAIN_TYPE linear`, a training batch is `(embeddings, labels)`, and a kNN-weighted
    loss adds each sample's support (see `KnnWeightedLoss`). With `finetune`, a batch is
    `(images, targets)`, and a kNN-weighted loss adds each image's index in the dataset.

    Args:
        cfg: The run's config.
        info: Facts about the training data, as `describe` returns them.

    Attributes:
        epoch_bank: A copy of `bank` from the start of the epoch, which a kNN-weighted loss uses. It
            is separate so that an evaluation within an epoch does not change the training.

    Raises:
        UserError: If the `KNN` keys conflict with the rest of the config, or if the model's last
            layer does not map one vector per image to the logits.
    """

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        super().__init__(cfg, info)
        self.loss_uses_knn = isinstance(self.criterion.function, KnnWeightedLoss)
        self.epoch_bank = FeatureBank(self.bank.num_classes, cfg.KNN.CENTER, cfg.KNN.SIMILARITY)
        self._table: list[Tensor] = []
        if self.train_type != "finetune":
            self.model.requires_grad_(False)
            get_head(self.model).requires_grad_(self.train_type == "linear")

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
        """Return the loader that suits `KNN.TRAIN_TYPE`.

        Raises:
            UserError: If a kNN-weighted loss is combined with image mixing or `dual_cutout`.
        """
        self.train_data = dataset = self.checked(dataset, "DATASETS.TRAIN")
        self._warn_of_lone_images()
        if self.train_type == "knn":
            return IdleLoader(plan)
        if self.train_type == "linear":
            return TableLoader(dataset, plan, self.build_sampler(dataset), lambda: self._table)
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

    def _warn_of_lone_images(self) -> None:
        counts = zip(self.info["classes"], self.info.get("class_counts", ()), strict=False)
        lonely = [name for name, count in counts if count == 1]
        if lonely and self.loss_uses_knn and self.train_type != "knn":
            logger.warning(
                "Classes with one training image: %s. No neighbour can vote for such an image, so "
                "the loss gives it the greatest weight.",
                textwrap.shorten(", ".join(lonely), 200),
            )

    def hooks(self) -> list[Any]:
        """Return the hook that builds the bank before training and between epochs."""
        return [BankBuilder()]

    def has_evaluation(self, datasets: Mapping[str, Any]) -> bool:
        """Return True, because the last evaluation puts the bank in the final checkpoint."""
        return True

    def begin_epoch(self, plan: BatchPlan) -> None:
        """Bring the bank up to date, and let the loss use it until the next call."""
        self.refresh(plan)
        if self.loss_uses_knn:
            self.epoch_bank.set_extra_state(self.bank.get_extra_state())

    def load_table(self, plan: BatchPlan) -> None:
        """Collect the embeddings, labels and supports on which the train type `linear` trains.

        A sample's support is the probability that its neighbours give to its true label. The bank
        does not change in `linear`, so each support is computed only once.
        """
        vectors, embeddings, labels = self.extract(self.train_data, unlimited(plan))
        self._table = [embeddings, labels]
        if self.loss_uses_knn:
            rows, device = comm.shard(len(labels)), plan.device
            self._table += comm.gather_outputs(
                lambda ids: [self._support(vectors[ids], labels[ids].to(device), ids.to(device))],
                torch.arange(rows.start, rows.stop).split(QUERY_CHUNK),
            )

    def _support(self, vectors: Tensor, labels: Tensor, ids: Tensor) -> Tensor:
        """Return the probability that the other training images give to each sample's label."""
        k, temperature, _ = self.epoch_bank.notes["alone"]
        votes: Tensor = self.epoch_bank(vectors, k, temperature, own=ids)
        return votes.gather(1, labels[:, None])[:, 0]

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
            extra = [self._support(found.pooled(self.cfg.KNN.POOL), targets, *extra)]
        else:
            return super().loss((inputs, targets))
        self.outputs = logits.detach()
        events.log("train_accuracy", (logits.argmax(1) == targets).float().mean())
        loss: Tensor = self.criterion(logits, targets, *extra)
        return loss

    def input_images(self, batch: Any) -> Any:
        """Return a batch's images (N, C, H, W) for TensorBoard, or None unless fine-tuning."""
        return super().input_images(batch) if self.train_type == "finetune" else None
