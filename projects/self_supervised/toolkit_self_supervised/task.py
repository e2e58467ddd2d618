"""What every self-supervised method shares: a backbone, views, an online probe and a kNN score."""

import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.utils import make_grid

from toolkit.config import CfgNode
from toolkit.data import (
    BatchPlan,
    DatasetLike,
    Datasets,
    LabelledImages,
    TrainLoader,
    align,
    build_view_loader,
    building_data,
    holds_out,
    index_of,
)
from toolkit.engine import HookBase, write_embeddings
from toolkit.modeling import MODEL_REGISTRY, evaluation_mode, without_head
from toolkit.solver import OptimizerSpec
from toolkit.tasks import ImageTask, Phase
from toolkit.utils import (
    Info,
    PredictionRequest,
    Results,
    Size,
    UserError,
    comm,
    events,
    log_caveat,
)
from toolkit_knn import FeatureBank, unlimited

from .collapse import CollapseWatch, measure
from .config import configured_views
from .layers import over_views
from .memory import MemoryUpdate, Queue

Batch = tuple[list[Tensor], Tensor]
Loss = Tensor | Mapping[str, Tensor]

_PROBE_LR = 0.01


class SelfSupervisedTask(ImageTask):
    """The base class of self-supervised methods.

    A subclass sets `self.projector` and implements `objective`. The base class provides the views,
    the backbone `self.model`, a linear probe, kNN evaluation and the check for a collapse.

    A batch is `(views, labels)`: a list of V tensors (N, C, H, W), with the large views first, and
    labels (N,). The labels train only the probe. The probe has its own phase, so the labels cannot
    affect the backbone even through gradient clipping.

    Args:
        cfg: the run's config.
        info: the facts about the training data that `describe` returned.

    Attributes:
        model: `MODEL` without its head, which maps images to features (N, `width`).
        width: the number of features.
        probe: a linear classifier of the features, if the training images have `classes`. It
            standardises them, so that one learning rate suits every backbone.
        projector: a module that maps features (V, N, `width`) to embeddings (V, N, D).
        splittable: set this to False if `objective` compares the images of a batch with each other.
            Gradient accumulation is then refused.
        outputs: the detached `features` and `embeddings` of each chunk of the current step.

    Raises:
        UserError: if the `VIEWS` keys are invalid, `INPUT.AUGMENTATIONS` is empty,
            `TEST.EVALUATORS` is set, or the model does not give one vector per image at each view's
            size.
    """

    projector: nn.Module
    splittable = True

    def __init__(self, cfg: CfgNode, info: Info) -> None:
        super().__init__(cfg, info)
        if cfg.TEST.EVALUATORS:
            raise UserError("A self-supervised task has its own metrics. Remove TEST.EVALUATORS.")
        if cfg.BANK.DATASET in cfg.DATASETS.TRAIN and holds_out(cfg):
            raise UserError(
                "BANK.DATASET would have the images that are held out for validation. Leave it "
                "empty, so that the rest of DATASETS.TRAIN votes."
            )
        # Always build two classes. Initialising a head of another size would consume other random
        # numbers, so the labels would change the run.
        self.model = without_head(self.build(MODEL_REGISTRY, cfg.MODEL, num_classes=2))
        self.width = self._width_at(self.spec.image_size)
        self.classes = info.get("classes", [])
        if self.classes:
            # Random initial values would also let the labels change the run.
            linear = nn.utils.skip_init(nn.Linear, self.width, len(self.classes))
            for parameter in linear.parameters():
                nn.init.zeros_(parameter)
            self.probe = nn.Sequential(nn.BatchNorm1d(self.width, affine=False), linear)
        self.views = configured_views(cfg, self.spec.image_size)
        self.outputs: dict[int, dict[str, Tensor]] = {}
        self._is_training = False
        for size in {view.size for view in self.views if view.size}:
            try:
                width = self._width_at(size)
                if width != self.width:
                    raise ValueError(f"it gives {width} features, not {self.width}")
            except (RuntimeError, AssertionError, ValueError) as error:
                raise UserError(
                    f"MODEL cannot take views of {size[0]}×{size[1]} ({error}). Change VIEWS.SIZE "
                    "or VIEWS.SMALL_SIZE, or let the model take any size: `neck: average` for "
                    "convnet, `options: {dynamic_img_size: true}` for timm's ViTs."
                ) from None

    def _width_at(self, size: Size) -> int:
        """Return the model's number of features for images of this (height, width)."""
        with evaluation_mode(self.model, seed=0):
            features = self.model(torch.randn(2, self.spec.in_channels, *size))
        if getattr(features, "ndim", 0) != 2:
            raise UserError(
                "Without its last layer, MODEL must give one vector for each image, not "
                f"{getattr(features, 'shape', type(features).__name__)}. Choose another model, or "
                "give yours a get_classifier() method that returns the layer to remove."
            )
        return features.shape[1]

    # Data

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: DatasetLike) -> Info:
        info = super().describe(cfg, dataset)
        if len(info.get("classes", ())) == 1:  # A folder with a single subfolder has no labels.
            del info["classes"], info["num_classes"]
        return info

    @cached_property
    def bank_data(self) -> DatasetLike | None:
        """The labelled dataset in which the kNN looks for neighbours, or None if there is none."""
        cfg = self.cfg
        if cfg.BANK.DATASET.NAME:
            with building_data(cfg, "TRAIN"):
                dataset = self.build_dataset(cfg, cfg.BANK.DATASET, "BANK.DATASET")
            _require_labels(dataset, "BANK.DATASET")
            return dataset
        if self.classes and cfg.DATASETS.TRAIN:
            return align(self.splits.train, self.classes, "DATASETS.TRAIN")
        return None

    def build_eval_dataset(self, spec: CfgNode, key: str) -> DatasetLike:
        bank = self.cfg.BANK.DATASET
        if spec in (self.cfg.DATASETS.TRAIN if self.classes and not bank.NAME else [bank]):
            raise UserError(
                f"{key}: {spec.NAME} also fills the kNN's bank, so each image would vote for "
                "itself. Score other images, or use DATASETS.VAL_FRACTION."
            )
        return super().build_eval_dataset(spec, key)

    def checked(self, dataset: DatasetLike, key: str) -> DatasetLike:
        _require_labels(dataset, key)
        if self.cfg.BANK.DATASET.NAME:
            return align(dataset, index_of(self.bank_data).classes, key)
        if self.classes and self.cfg.DATASETS.TRAIN:
            return align(dataset, self.classes, key)
        log_caveat(
            f"There are no labelled training images, so in {key} each image's neighbours are "
            "sought among that dataset's other images. For the usual kNN score, set BANK.DATASET."
        )
        return dataset

    def build_train_loader(self, dataset: DatasetLike, plan: BatchPlan) -> TrainLoader:
        if not self.splittable and plan.batch_size < 2:
            raise UserError("This method compares images, so SOLVER.IMS_PER_BATCH must exceed 1.")
        self._is_training = True
        dataset = align(dataset, self.classes, "DATASETS.TRAIN")
        size = index_of(dataset).size
        for queue in self.modules():
            if size and isinstance(queue, Queue) and len(queue.value) > size:
                log_caveat(
                    f"The queue holds {len(queue.value)} keys of only {size} images, so "
                    "each image is among its own negatives. Lower TASK.ARGS.queue_size."
                )
        options = self.loader_options()
        options.update(channels_last=self.offers_channels_last, num_classes=len(self.classes))
        sampler = self.build_sampler(dataset)
        return build_view_loader(self.cfg, dataset, plan, self.spec, self.views, sampler, **options)

    def input_images(self, batch: Batch) -> Tensor:
        """Arrange each image's views in a grid, with the small views enlarged.

        Args:
            batch: a training batch.

        Returns:
            One picture for each of the N images, (N, C, H, W), with values from 0 to 1.
        """
        views, _ = batch
        tiles = [self.spec.to_uint8(F.interpolate(view, views[0].shape[2:])) for view in views]
        across = math.ceil(len(views) ** 0.5)
        grids = [make_grid(own, across, 0, pad_value=255) for own in torch.stack(tiles, 1)]
        return torch.stack(grids) / 255

    # Training

    def objective(self, embeddings: Tensor, large_views: list[Tensor]) -> Loss:
        """Compute the method's loss. Every subclass must implement this.

        Args:
            embeddings: the projector's outputs (V, N, D) for all views, with the large ones first.
            large_views: the images (N, C, H, W) of each large view, for a teacher to encode.

        Returns:
            The mean loss over the N images, or a dict of named terms that the trainer adds up.
        """
        raise NotImplementedError(f"{type(self).__name__} must define objective()")

    def loss(self, batch: Batch) -> Loss:
        """Run the backbone and the projector on all views, and pass the embeddings to `objective`.

        Args:
            batch: the views and the labels of one chunk.

        Returns:
            The result of `objective`.
        """
        features = over_views(self.model, batch[0])
        embeddings = self.projector(features)
        outputs = {"features": features.detach(), "embeddings": embeddings.detach()}
        self.outputs[self.rows.start] = outputs
        return self.objective(embeddings, batch[0][: self.cfg.VIEWS.COUNT])

    def probe_loss(self, batch: Batch) -> Tensor:
        """Compute the probe's loss, from the features that `loss` stored for the large views.

        Args:
            batch: the same chunk that `loss` was given.

        Returns:
            The mean cross-entropy, whose gradient reaches only the probe.
        """
        features = self.outputs[self.rows.start]["features"][: self.cfg.VIEWS.COUNT]
        logits = self.probe(features.flatten(0, 1).float())
        labels = batch[1].repeat(len(features))
        events.log("train_probe_accuracy", (logits.argmax(1) == labels).float().mean())
        return F.cross_entropy(logits, labels)

    def phases(self) -> list[Phase]:
        phases = [Phase("train", self.loss, splittable=self.splittable)]
        if self.classes:
            phases.append(Phase("probe", self.probe_loss, ["probe"]))
        return phases

    def optimizer_specs(self) -> dict[str, OptimizerSpec]:
        trained = nn.ModuleDict(dict(self.named_children()))
        for name, parameter in self.named_parameters(recurse=False):
            trained.register_parameter(name, parameter)
        specs = {"model": OptimizerSpec(trained)}
        if self.classes:
            specs["probe"] = OptimizerSpec(
                trained.pop("probe"), _PROBE_LR, weight_decay=0, optimizer="adam"
            )
        return specs

    def hooks(self) -> list[HookBase]:
        return [MemoryUpdate(), CollapseWatch()]

    # Evaluation and prediction

    def embed(self, images: Tensor) -> Tensor:
        """Return the backbone's float32 features (N, `width`) of normalised images (N, C, H, W)."""
        return self.model(images).float()

    def inference(self, batch: LabelledImages) -> Tensor:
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
        return self.probe(features).float().softmax(1) if self.classes else features

    def write_predictions(self, request: PredictionRequest) -> None:
        """Write the probe's classes for `toolkit predict`, or else the features.

        Features are written if the output is an `.npz` file, or if the run had no labels.

        Args:
            request: the command's inputs, output and options.
        """
        if self.classes and not str(request.output).lower().endswith(".npz"):
            super().write_predictions(request)
        else:
            write_embeddings(self, request)

    def evaluate(
        self, datasets: Datasets, plan: BatchPlan, output_dir: Path | None = None
    ) -> Results:
        """Score the features of each dataset. Every rank must call this.

        Args:
            datasets: labelled datasets, by name.
            plan: the batch size, the device and the limit on the number of scored images. The limit
                does not apply to the bank.
            output_dir: not used, since this task writes no files in evaluation.

        Returns:
            For each dataset, `knn_accuracy` as a fraction, `spread`, `dimensions`, `bank_size` and
            `num_samples`. `probe_accuracy` is added if there is a probe for the dataset's classes.

        Raises:
            UserError: if a feature is not finite, or the bank's labels are not class indices.
        """

        def extract(dataset: DatasetLike, plan: BatchPlan) -> tuple[Tensor, Tensor]:
            features, labels = comm.gather_outputs(
                lambda batch: (self.inference(batch), batch[1]),
                self.build_eval_loader(dataset, plan),
            )
            if not features.isfinite().all():
                raise UserError("MODEL gives features that are not finite. Try without SOLVER.AMP.")
            return features, labels

        def bank_of(dataset: DatasetLike) -> FeatureBank:
            classes = len(index_of(dataset).classes)
            features, labels = extract(dataset, unlimited(plan))
            if labels.ndim != 1 or labels.min() < 0 or labels.max() >= classes:
                raise UserError(f"The kNN's labels must be class indices from 0 to {classes - 1}.")
            bank = FeatureBank(classes, similarity="cosine").to(plan.device)
            bank.fill(features, labels)
            return bank

        shared = None if self.bank_data is None else bank_of(self.bank_data)
        keys = self.cfg.BANK
        results = {}
        for name, dataset in datasets.items():
            features, labels = extract(dataset, plan)
            bank = shared or bank_of(dataset)
            guesses = {
                "knn_accuracy": bank.classify(features, keys.K, keys.TEMPERATURE, not shared)
            }
            # Bare weights come without a trained probe.
            has_probe = index_of(dataset).classes == self.classes
            if has_probe and (self._is_training or self.probe[0].num_batches_tracked):
                guesses["probe_accuracy"] = self.probe(features.to(plan.device)).argmax(1).cpu()
            results[name] = {
                **{key: float((found == labels).double().mean()) for key, found in guesses.items()},
                **measure(features),
                "bank_size": bank.size,
                "num_samples": len(labels),
            }
        return results

    def lower_is_better(self, metric: str) -> bool:
        return False


def _require_labels(dataset: DatasetLike, key: str) -> None:
    if len(index_of(dataset).classes) < 2:
        raise UserError(
            f"{key} has no labels for the kNN. A folder needs a subfolder for each of two or more "
            "classes, and a dataset their names as `classes`. To train without any labels, set "
            "only DATASETS.TRAIN."
        )
