"""`DATASETS.VAL_FRACTION` and `FOLDS` for a task that does not apply them itself."""

from typing import Any

from torch.utils.data import IterableDataset

from toolkit.config import CfgNode, reads
from toolkit.data import holds_out, split_validation

HELD_OUT = "held_out"

_ATTRIBUTE = "held_out_by_trainer"


def without_held_out(cfg: CfgNode, dataset: Any) -> Any:
    """Return the training data without its held-out part, which `held_out_of` then returns.

    If the task read the config key while it built the data, the task has made the split itself, and
    the data is returned unchanged. If the data cannot be split, the key stays unread, so that the
    run warns about it.
    """
    key = holds_out(cfg)
    can_split = hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
    if not key or key in reads.read_so_far(cfg) or cfg.RULES == 1 or not can_split:
        return dataset
    if key == "DATASETS.VAL_FRACTION" and reads.peek(cfg.DATASETS, "VAL"):
        return dataset
    kept, held = split_validation(cfg, dataset)
    setattr(kept, _ATTRIBUTE, held)
    return kept


def held_out_of(train_dataset: Any) -> dict[str, Any]:
    held = getattr(train_dataset, "__dict__", {}).get(_ATTRIBUTE)
    return {} if held is None else {HELD_OUT: held}
