"""The task that `fit` builds around an existing model and loss."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from toolkit.config import CfgNode
from toolkit.data.images.ops import in_layout
from toolkit.evaluation.batches import predictions_of, targets_of
from toolkit.modeling import LOSS_REGISTRY, MODEL_REGISTRY, evaluation_mode
from toolkit.utils import Registry, UserError
from toolkit.utils.tree import map_tensors, to_device

from .calling import has_targets
from .layout import takes_channels_last
from .supervised import SupervisedTask

_MIN_CONVERTED_VALUES = 1 << 15  # A smaller batch gains too little from another layout.


class GivenModelTask(SupervisedTask):
    """Trains a given model. A `sample` batch decides the default loss and evaluators."""

    def __init__(
        self, cfg: CfgNode, info: Mapping[str, Any], model: nn.Module, loss: Any, sample: Any
    ) -> None:
        targets = targets_of(sample) if has_targets(sample) else None
        is_numeric = isinstance(targets, torch.Tensor) and targets.is_floating_point()
        # Hold them in a list, because a module cannot be assigned before `Module.__init__` has run.
        self._given = [model, loss, "mse" if is_numeric else "cross_entropy"]
        super().__init__(cfg, info)
        self.takes_own_loss = self.takes_own_loss and loss is None
        self._channels_last = False
        device = next(model.parameters(), torch.empty(0)).device
        with evaluation_mode(self):  # This forward pass also initialises any lazy modules.
            sample = to_device(sample, device)
            outputs = self.inference(sample)
            if self._gains_from_channels_last(sample):
                trial = functools.partial(
                    self._infer_channels_last, map_tensors(torch.clone, sample)
                )
                self._channels_last = takes_channels_last(cfg, model, trial)
        self._suited = self._suitable_evaluators(outputs, targets, is_numeric)

    def build(self, registry: Registry, spec: Any, key: str = "", /, **offered: Any) -> Any:
        model, loss, default_loss = self._given
        if registry is MODEL_REGISTRY and spec is self.cfg.MODEL:
            return model
        if registry is LOSS_REGISTRY and spec is self.cfg.LOSS:
            if loss is not None and not isinstance(loss, str | Mapping):
                return loss
            spec = loss or (default_loss if self.loss_is_default() else spec)
        return super().build(registry, spec, key, **offered)

    def inference(self, batch: Any) -> Any:
        """Return the model's outputs. In training, its images may first be made channels-last."""
        converts = self._channels_last and self.training
        return self._infer_channels_last(batch) if converts else super().inference(batch)

    def _infer_channels_last(self, batch: Any) -> Any:
        outputs = super().inference((in_layout(batch[0], last=True), *batch[1:]))
        return map_tensors(torch.Tensor.contiguous, outputs)  # The loss may call `view` on them.

    def _gains_from_channels_last(self, sample: Any) -> bool:
        images = sample[0] if type(sample) in (tuple, list) else None
        return (
            isinstance(images, torch.Tensor)
            and images.ndim == 4
            and images[0].numel() * self.cfg.SOLVER.IMS_PER_BATCH >= _MIN_CONVERTED_VALUES
            and any(isinstance(layer, nn.Conv2d) for layer in self.model.modules())
        )

    def _suitable_evaluators(self, outputs: Any, targets: Any, is_numeric: bool) -> list[Any]:
        try:
            predictions = predictions_of(outputs)
        except UserError:
            return []
        if not (isinstance(predictions, torch.Tensor) and isinstance(targets, torch.Tensor)):
            return []
        if (
            not is_numeric
            and targets.ndim == 1
            and predictions.ndim == 2
            and predictions.shape[1] > 1
        ):
            count, names = predictions.shape[1], self.info.get("classes", [])
            self.info["num_classes"] = count
            # A head may have more outputs than the data has classes.
            names = [*names, *map(str, range(len(names), count))]
            return [{"NAME": "classification", "ARGS": {"classes": names}}]
        is_distance = self.criterion.kind == "numbers"
        return ["regression"] if is_distance and predictions.numel() == targets.numel() else []

    def default_evaluators(self) -> list[Any]:
        return list(self._suited)
