"""The base of the tasks whose model turns each image into one vector."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from toolkit.config import CfgNode
from toolkit.data import BatchPlan, TrainLoader, index_of
from toolkit.data.images.transforms.erasing import DualCutout
from toolkit.utils import Registry, UserError

from .image import ImageTask
from .supervised import SupervisedTask
from .task import Info


class ImageModelTask(ImageTask, SupervisedTask):
    """The supervised task for images, whose model has `info["num_classes"]` outputs.

    A subclass describes its targets: `describe` finds them in the data, `loss_targets` encodes them
    for the loss, and `inference` decodes the outputs.
    """

    reports_loss = False
    _dual_cutout: DualCutout | None = None

    def __init__(self, cfg: CfgNode, info: Info) -> None:
        super().__init__(cfg, info)
        if min(self.spec.image_size) <= cfg.TEST.SHIFT:
            raise UserError(
                f"TEST.SHIFT is {cfg.TEST.SHIFT} pixels, but the images are only "
                f"{min(self.spec.image_size)} high or wide. Lower it; 1 is usual."
            )

    def build(self, registry: Registry, spec: Any, key: str = "", /, **offered: Any) -> Any:
        """Like `Task.build`, but offer evaluators more values.

        Those are the images' `mean` and `std`, the files' `paths`, and vector targets' `names`.
        """
        if "dataset_name" in offered:
            offered.update(
                mean=self.spec.mean, std=self.spec.std, paths=index_of(offered["dataset"]).paths
            )
            if "targets" in self.info:
                offered["names"] = self.info["targets"]
        return super().build(registry, spec, key, **offered)

    def loader_options(self) -> dict[str, Any]:
        # Only labels can be mixed with their images.
        return {"num_classes": self.info["num_classes"]} if "classes" in self.info else {}

    def build_train_loader(self, dataset: Any, plan: BatchPlan) -> TrainLoader:
        loader: Any = super().build_train_loader(dataset, plan)
        self._dual_cutout = loader.pipeline.dual_cutout
        if self._dual_cutout and self.target_kind != "class":
            raise UserError("INPUT.AUGMENTATIONS: dual_cutout is for classification. Use cutout.")
        return loader

    def training_outputs(self, batch: Any) -> Any:
        return self.run_model(batch[0])

    def view_outputs(self, images: Tensor) -> list[tuple[float, Tensor]]:
        """Return the weight and the outputs (N, K) of each view of `TEST.SHIFT` and `TEST.FLIP`."""
        views, shift, (height, width) = [(1.0, images)], self.cfg.TEST.SHIFT, images.shape[2:]
        if shift:
            padded = functional.pad(images, (shift,) * 4, mode="reflect")
            moved = (padded[:, :, at : at + height, at : at + width] for at in (0, 2 * shift))
            views = [(0.5, images), *((0.25, self.laid_out(view)) for view in moved)]
        if self.cfg.TEST.FLIP:
            views = [(weight / 2, each) for weight, view in views for each in (view, view.flip(3))]
        return [(weight, self.run_model(view)) for weight, view in views]

    def run_model(self, images: Tensor) -> Tensor:
        """Return the model's outputs (N, K). Raise UserError if they have another shape."""
        logits: Tensor = self.model(images)
        if isinstance(logits, Tensor) and logits.shape[1:] == (self.info["num_classes"],):
            return logits
        found = (
            f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
        )
        raise UserError(
            f"MODEL must return logits of shape (N, {self.info['num_classes']}), one for each "
            f"class or target, but returned {found}. Let it take the argument num_classes."
        )
