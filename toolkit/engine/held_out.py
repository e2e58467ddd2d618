"""`DATASETS.VAL_FRACTION` for a task that does not apply it itself."""

from typing import Any

from torch.utils.data import IterableDataset

from toolkit.config import CfgNode, reads
from toolkit.data import hold_out

HELD_OUT = "held_out"

_KEY = "DATASETS.VAL_FRACTION"
_ATTRIBUTE = "held_out_by_trainer"


def without_held_out(cfg: CfgNode, dataset: Any) -> Any:
    """The newly built training data, less the held-out part, which `held_out_of` then gives.

    A task that has read the key while it built the data has dealt with it. Where no split is
    possible the key stays unread, and so is warned of.
    """
    data = cfg.DATASETS
    can_split = hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)
    if _KEY in reads.read_so_far(cfg) or cfg.RULES == 1 or not can_split or reads.peek(data, "VAL"):
        return dataset
    if not data.VAL_FRACTION:
        return dataset
    kept, held = hold_out(dataset, data.VAL_FRACTION, data.SPLIT_SEED)
    setattr(kept, _ATTRIBUTE, held)
    return kept


def held_out_of(train_dataset: Any) -> dict[str, Any]:
    held = getattr(train_dataset, "__dict__", {}).get(_ATTRIBUTE)
    return {} if held is None else {HELD_OUT: held}
