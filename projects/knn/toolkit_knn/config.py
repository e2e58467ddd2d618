"""The `KNN` keys."""

from toolkit.config import CfgNode

_HUNDREDTHS, _TENTHS = ([n / scale for n in range(1, 10)] for scale in (100, 10))
TEMPERATURES = (1e-4, 1e-3, *_HUNDREDTHS, *_TENTHS, 1.0, 10.0)
MIXES = tuple(n / 20 for n in range(21))


def add_config(cfg: CfgNode) -> None:
    cfg.KNN = CfgNode()
    define = cfg.KNN.define
    define(
        "TRAIN_TYPE",
        "linear",
        "`knn` trains nothing, `linear` trains the head on cached features, and `finetune` trains "
        "the model on images.",
        choices=("knn", "linear", "finetune"),
    )
    define("POOL", "max", "How a CNN's last map becomes a kNN feature.", choices=("max", "avg"))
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
        "The neighbour counts to try. Empty: 1, 2, 4, ..., 512, the number of classes, and the "
        "mean size of a class.",
        int,
        minimum=1,
    )
    define("TEMPERATURE", TEMPERATURES, "The temperatures to try.", minimum=1e-12)
    define("MIX", MIXES, "The kNN's shares of the prediction to try.", minimum=0, maximum=1)
    define(
        "PER_CLASS",
        0,
        "Keep only this many images of each class of each `DATASETS.TRAIN`, drawn by "
        "`DATASETS.SPLIT_SEED` before `VAL_FRACTION` takes its share. 0: all.",
        minimum=0,
    )
    define(
        "SAVE_FEATURES",
        False,
        "Write `features.npz` for each `DATASETS.TEST`, for the recipe `knn/features`.",
        may_change=True,
    )
    define("CACHE", True, "Keep the features of a backbone that is not trained.", may_change=True)
    define(
        "CACHE_DIR",
        "",
        "Where to keep them. Empty: `knn` in the toolkit's cache folder.",
        "path",
        may_change=True,
    )
