"""Checks of the config and the model that the `knn` task makes before it starts."""

import torch
from torch import nn

from toolkit.config import CfgNode
from toolkit.data import ImageSpec
from toolkit.modeling import evaluation_mode, forward_features, get_head
from toolkit.utils import UserError


def check_config(cfg: CfgNode, has_images: bool) -> None:
    keys, data = cfg.KNN, cfg.DATASETS
    for name in "TEMPERATURE", "MIX":
        if not keys[name]:
            raise UserError(f"KNN.{name} is empty. Give one value, or a list of values to try.")
    if keys.TRAIN_TYPE == "finetune" and not has_images:
        raise UserError("Stored features have no backbone. Set KNN.TRAIN_TYPE linear or knn.")
    if cfg.TEST.FLIP or cfg.TEST.SHIFT:
        raise UserError("The knn task uses one view of an image. Remove TEST.FLIP and TEST.SHIFT.")
    if keys.TRAIN_TYPE != "finetune" and cfg.INPUT.AUGMENTATIONS:
        raise UserError(
            f"KNN.TRAIN_TYPE {keys.TRAIN_TYPE} sees each image once, so INPUT.AUGMENTATIONS must "
            "be []. To train only the head on augmented images, use finetune and freeze the rest."
        )
    for spec in data.VAL:
        # A file of features holds all its splits, so it may be named for each.
        if has_images and spec in (*data.TEST, *data.TRAIN):
            raise UserError(
                f"{spec.NAME} is in DATASETS.VAL too, so the kNN would be tuned on data that is "
                "reported, or that fills the bank. Use DATASETS.VAL_FRACTION instead of VAL."
            )
    choices = [keys.K, keys.TEMPERATURE] + ([] if keys.TRAIN_TYPE == "knn" else [keys.MIX])
    if data.TRAIN and not (data.VAL or data.VAL_FRACTION) and any(len(c) != 1 for c in choices):
        raise UserError(
            "The kNN is tuned on held-out data, never on DATASETS.TEST. Set DATASETS.VAL or "
            "DATASETS.VAL_FRACTION, or give KNN.K, KNN.TEMPERATURE and KNN.MIX one value each."
        )


def check_head(model: nn.Module, spec: ImageSpec, num_classes: int) -> None:
    """Check that the head alone turns embeddings into the model's logits.

    The task computes logits from stored embeddings, which would otherwise give wrong results.
    """
    with evaluation_mode(model, seed=0):
        found = forward_features(model, torch.randn(2, spec.in_channels, *spec.image_size))
        head = get_head(model)
        logits = None if isinstance(head, nn.Conv2d) else head(found.embedding)
    if logits is None or not (
        logits.shape == found.logits.shape == (2, num_classes)
        and torch.allclose(logits.softmax(1), found.logits.softmax(1), atol=1e-5, equal_nan=True)
    ):
        raise UserError(
            f"The knn task needs a MODEL whose last layer maps one vector per image to the "
            f"{num_classes} logits, and {head} does not. Choose another model, or give yours a "
            "get_classifier() method that returns that layer."
        )
