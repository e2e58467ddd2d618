"""Image classification: one label for each image."""

import math

import torch
from torch import Tensor

from toolkit.config import CfgNode
from toolkit.data import DatasetLike, LabelledImages, index_of
from toolkit.data.images.batching import check_targets
from toolkit.evaluation import EvaluatorSpecs
from toolkit.modeling import dual_cutout_loss
from toolkit.utils import Info, UserError, events

from .criterion import Criterion
from .image import ImageModelTask
from .label_checks import check_class_names
from .task import TASK_REGISTRY, Loss


@TASK_REGISTRY.register("classification")
class ClassificationTask(ImageModelTask):
    """Classifies images, by training `MODEL` with `LOSS` on augmented images and labels.

    A batch is `(images, targets)`, with normalised images of shape (N, C, H, W). The targets are
    class indices (N,), or class probabilities (N, K) after mixup or CutMix. The model must return
    logits of shape (N, K).
    """

    # Data

    @classmethod
    def describe(cls, cfg: CfgNode, dataset: DatasetLike) -> Info:
        """Return the classes, the preprocessing and, if the labels are listed, `class_counts`.

        Raises:
            UserError: if there are fewer than two classes, a label is out of range, or the labels
                are clearly measurements and not classes.
        """
        index = index_of(dataset)
        classes = index.classes
        if len(classes) < 2:
            found = f"only the class {classes[0]!r}" if classes else "no classes"
            raise UserError(
                f"DATASETS.TRAIN has {found}. A folder needs a subfolder for each class, and a "
                "dataset the list of their names as `classes`. If a CSV file holds the labels, "
                "name that file."
            )
        check_class_names(index)
        info = super().describe(cfg, dataset)
        if index.labels is not None:
            labels = check_targets(torch.tensor(index.labels), len(classes))
            info["class_counts"] = labels.bincount(minlength=len(classes)).tolist()
        return info

    # Training

    def loss(self, batch: LabelledImages) -> Loss:
        """Apply `LOSS` to the logits and targets. Also set `outputs` and log `train_accuracy`."""
        images, targets = batch
        if self._dual_cutout is None:
            loss = super().loss(batch)
        else:
            first, second = (self.run_model(view) for view in images.chunk(2, dim=1))
            self.outputs = (first + second).detach() / 2
            function = self.criterion.function
            alpha = self._dual_cutout.alpha
            of_both = Criterion(
                lambda pair, labels: dual_cutout_loss(function, pair[0], pair[1], labels, alpha)
            )
            loss = of_both((first, second), targets)
        # With mixed targets, a prediction scores the predicted class's share of the target.
        predicted = self.outputs.argmax(1)
        hits = predicted == targets if targets.ndim == 1 else targets.gather(1, predicted[:, None])
        events.log("train_accuracy", hits.mean(dtype=torch.float32))
        return loss

    # Evaluation and prediction

    def inference(self, batch: tuple[Tensor, object]) -> Tensor:
        """Return the logits (N, K).

        With `TEST.FLIP` or `TEST.SHIFT`, return the log of the mean probability over the views.
        """
        views = self.view_outputs(batch[0])
        if len(views) == 1:
            return views[0][1]
        weighted = [logits.float().log_softmax(1) + math.log(weight) for weight, logits in views]
        return torch.stack(weighted).logsumexp(0)

    def predict(self, images: Tensor) -> Tensor:
        """Return probabilities (N, K) for preprocessed images (N, C, H, W). Use eval mode."""
        return self.inference((self.laid_out(images), None)).float().softmax(1)

    def default_evaluators(self) -> EvaluatorSpecs:
        return ["classification"]
