"""What every self-supervised method shares: views, a projector, an online probe, and guards."""

import logging
import math
from collections.abc import Mapping, Sized
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.config import CfgNode
from toolkit.data import BatchPlan, TrainLoader, build_view_loader
from toolkit.solver import OptimizerSpec
from toolkit.tasks import Phase
from toolkit.utils import CAVEAT, UserError, events

from .config import configured_views
from .hooks import CollapseWatch, MemoryUpdate
from .layers import over_views
from .memory import Queue
from .scoring import ScoredBackbone

logger = logging.getLogger(__name__)

Batch = tuple[list[Tensor], Tensor]

_PROBE_LR = 0.01


class SelfSupervisedTask(ScoredBackbone):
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
        projector: a module that maps features (V, N, `self.width`) to embeddings (V, N, D).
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

    def __init__(self, cfg: CfgNode, info: Mapping[str, Any]) -> None:
        super().__init__(cfg, info)
        self.views = configured_views(cfg, self.spec.image_size)
        self.large_count: int = cfg.VIEWS.COUNT
        self.outputs: dict[int, dict[str, Tensor]] = {}
        for size in sorted(
            {view.size for view in self.views if view.size} - {self.spec.image_size}
        ):
            self._check_size(size)

    def _check_size(self, size: tuple[int, int]) -> None:
        try:
            width = self.width_at(size)
            problem = "" if width == self.width else f"it gives {width} features, not {self.width}"
        except (RuntimeError, AssertionError, ValueError) as error:
            problem = str(error)
        if problem:
            raise UserError(
                f"MODEL cannot take views of {size[0]}×{size[1]} ({problem}). Change VIEWS.SIZE "
                "or VIEWS.SMALL_SIZE, or let the model take any size: `neck: average` for convnet, "
                "`options: {dynamic_img_size: true}` for timm's ViTs."
            )

    def objective(self, embeddings: Tensor, large_views: list[Tensor]) -> Any:
        """Compute the method's loss. Every subclass must implement this.

        Args:
            embeddings: the projector's outputs (V, N, D) for all views, with the large ones first.
            large_views: the images (N, C, H, W) of each large view, for a teacher to encode.

        Returns:
            The mean loss over the N images, or a dict of named terms that the trainer adds up.
        """
        raise NotImplementedError(f"{type(self).__name__} must define objective()")

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
        if not self.splittable and plan.batch_size < 2:
            raise UserError("This method compares images, so SOLVER.IMS_PER_BATCH must exceed 1.")
        self.train_data = dataset = self.checked(dataset, "DATASETS.TRAIN")
        self._check_queues(dataset)
        options: dict[str, Any] = self.loader_options() | {
            "channels_last": self.offers_channels_last,
            "num_classes": len(self.classes),
        }
        sampler = self.build_sampler(dataset)
        return build_view_loader(self.cfg, dataset, plan, self.spec, self.views, sampler, **options)

    def _check_queues(self, dataset: Any) -> None:
        longest = max((len(m.value) for m in self.modules() if isinstance(m, Queue)), default=0)
        if isinstance(dataset, Sized) and longest > len(dataset):
            logger.warning(
                f"The queue holds {longest} keys of only {len(dataset)} images, so each image is "
                "among its own negatives. Lower TASK.ARGS.queue_size.",
                extra=CAVEAT,
            )

    def loss(self, batch: Batch) -> Any:
        """Run the backbone and the projector on all views, and pass the embeddings to `objective`.

        Args:
            batch: the views and the labels of one chunk.

        Returns:
            The result of `objective`.
        """
        views = batch[0]
        features = over_views(self.model, views)
        embeddings = self.projector(features)
        outputs = {"features": features.detach(), "embeddings": embeddings.detach()}
        self.outputs[self.rows.start] = outputs
        return self.objective(embeddings, views[: self.large_count])

    def probe_loss(self, batch: Batch) -> Tensor:
        """Compute the probe's loss, from the features that `loss` stored for the large views.

        Args:
            batch: the same chunk that `loss` was given.

        Returns:
            The mean cross-entropy, whose gradient reaches only the probe.
        """
        probe: Any = self.probe
        features = self.outputs[self.rows.start]["features"][: self.large_count]
        logits, labels = probe(features.flatten(0, 1).float()), batch[1].repeat(self.large_count)
        events.log("train_probe_accuracy", (logits.argmax(1) == labels).float().mean())
        return F.cross_entropy(logits, labels)

    def phases(self) -> list[Phase]:
        phases = [Phase("train", self.loss, splittable=self.splittable)]
        if self.probe is not None:
            phases.append(Phase("probe", self.probe_loss, ["probe"]))
        return phases

    def optimizer_specs(self) -> dict[str, OptimizerSpec]:
        trained = nn.ModuleDict({n: child for n, child in self.named_children() if n != "probe"})
        for name, parameter in self.named_parameters(recurse=False):
            trained.register_parameter(name, parameter)
        specs = {"model": OptimizerSpec(trained)}
        if self.probe is not None:
            specs["probe"] = OptimizerSpec(self.probe, _PROBE_LR, weight_decay=0, optimizer="adam")
        return specs

    def hooks(self) -> list[Any]:
        return [MemoryUpdate(), CollapseWatch()]

    def input_images(self, batch: Batch) -> Tensor:
        """Arrange each image's views in a grid, with the small views enlarged.

        Args:
            batch: a training batch.

        Returns:
            One picture for each of the N images, (N, C, H, W), with values from 0 to 1.
        """
        size, across = batch[0][0].shape[2:], math.ceil(math.sqrt(len(batch[0])))
        tiles = [self.spec.to_uint8(F.interpolate(view, size)) / 255 for view in batch[0]]
        tiles += [torch.ones_like(tiles[0])] * (-len(tiles) % across)
        lines = [torch.cat(tiles[i : i + across], dim=3) for i in range(0, len(tiles), across)]
        return torch.cat(lines, dim=2)
