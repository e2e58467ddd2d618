"""The `KNN` keys, and their conflicts with other keys."""

from toolkit.config import CfgNode
from toolkit.utils import UserError

TEMPERATURES = (1e-4, 1e-3, *(n / scale for scale in (100, 10) for n in range(1, 10)), 1.0, 10.0)
MIXES = tuple(n / 20 for n in range(21))


def add_config(cfg: CfgNode) -> None:
    """Add the `KNN` keys to `cfg`, in place."""
    cfg.KNN = CfgNode()
    define = cfg.KNN.define
    define(
        "TRAIN_TYPE",
        "linear",
        "`knn` trains nothing, `linear` trains the head on cached features, and `finetune` trains "
        "the model on images.",
        choices=("knn", "linear", "finetune"),
    )
    define(
        "POOL",
        "max",
        "How a CNN's last feature map is pooled into the kNN's feature vector.",
        choices=("max", "avg"),
    )
    define("CENTER", True, "Subtract the bank's mean before features are scaled to unit length.")
    define(
        "SIMILARITY",
        "distance",
        "`distance` is the negative squared distance; `cosine` is the dot product.",
        choices=("distance", "cosine"),
    )
    define(
        "K",
        (),
        "The neighbour counts to try. If empty, these are 1, 2, 4, ..., 512, the number of "
        "classes, and the mean size of a class.",
        int,
        minimum=1,
    )
    define(
        "TEMPERATURE",
        TEMPERATURES,
        "The temperatures to try for the neighbours' vote.",
        minimum=1e-12,
    )
    define(
        "MIX",
        MIXES,
        "The mixing weights to try. 0 uses only the classifier, and 1 only the kNN.",
        minimum=0,
        maximum=1,
    )
    define(
        "PER_CLASS",
        0,
        "Keep only this many images of each class in each entry of `DATASETS.TRAIN`. They are "
        "drawn by `DATASETS.SPLIT_SEED`, before `VAL_FRACTION` holds some out. 0 keeps all.",
        minimum=0,
    )
    define(
        "SAVE_FEATURES",
        False,
        "Write `features.npz` for each test set, which the recipe `knn/features` can read.",
        may_change=True,
    )
    define(
        "CACHE", True, "Cache features on disk, unless `TRAIN_TYPE` is `finetune`.", may_change=True
    )
    define(
        "CACHE_DIR",
        "",
        "The folder for cached features. If empty, `knn` in the toolkit's cache folder is used.",
        "path",
        may_change=True,
    )


def check_config(cfg: CfgNode, has_images: bool) -> None:
    keys = cfg.KNN
    data = cfg.DATASETS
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
