"""Recording a run's datasets, and detecting on resume that they have changed."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from toolkit.config import CfgNode, reads
from toolkit.config.section import to_plain
from toolkit.data import holds_out
from toolkit.data.fingerprint import Fingerprint, fingerprint, paths_of, shared_samples
from toolkit.data.splits import groups_of
from toolkit.utils import CAVEAT, UserError, comm

logger = logging.getLogger(__name__)

TRAIN = "DATASETS.TRAIN"

_KEY = "data"
_CURE = "Restore the data, or start a new run in another OUTPUT_DIR."

Stored = Mapping[str, Mapping[str, Any]]


class DataRecord:
    """The fingerprints of a run's datasets, as a part of its saved state. All ranks must build it.

    The constructor warns about samples that are both trained on and scored. `load_state_dict`
    refuses any change that could have moved a sample between training and evaluation, and warns
    about all other changes.
    """

    def __init__(
        self, cfg: CfgNode, train: Any, val: Mapping[str, Any], test: Mapping[str, Any]
    ) -> None:
        self._split_key = holds_out(cfg) if val and not reads.peek(cfg.DATASETS, "VAL") else ""
        self._now: Stored = comm.decided_by_main(lambda: _survey(cfg, train, val, test))
        self._first = self._now
        self.tests_changed = False

    def state_dict(self) -> dict[str, Any]:
        # Keep the run's first record, so that every later resume warns about a change again.
        return {_KEY: dict(self._first)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # A checkpoint from before these records has only the training set's size.
        if _KEY not in state:
            size = state["environment"].get("training set's size")
            if self._split_key and size not in (None, self._now[TRAIN]["size"]):
                raise self._split_is_lost(f"{TRAIN} {_resized(size, self._now[TRAIN]['size'])}")
            return
        self._first = state[_KEY]
        self.tests_changed = any(self._first.get(n) != now for n, now in self._now.items())
        names = [name for name in self._first if name in self._now]
        changes = {name: _change(self._first[name], self._now[name]) for name in names}
        moved = [n for n in names if self._first[n]["samples"] != self._now[n]["samples"]]
        described = "; ".join(f"{name} {changes[name]}" for name in moved)
        if self._split_key and any(not name.startswith("DATASETS.TEST") for name in moved):
            raise self._split_is_lost(described)
        if TRAIN in moved and len(moved) > 1:
            raise UserError(
                f"The data has changed since this run began: {described}. Samples may have moved "
                f"between training and evaluation, so the run cannot go on. {_CURE}"
            )
        for name, change in changes.items():
            if change:
                effect = "match an unbroken run" if name == TRAIN else "compare with earlier ones"
                logger.warning(
                    "Since this run began, %s %s. With other data, its results will not %s.",
                    *(name, change, effect),
                    extra=CAVEAT,
                )

    def _split_is_lost(self, change: str) -> UserError:
        return UserError(
            f"The data has changed since this run began: {change}. {self._split_key} would now "
            f"hold out other samples, some of which have been trained on. {_CURE}"
        )


def check_held_out(
    cfg: CfgNode, datasets: Mapping[str, Any], checkpoint: Mapping[str, Any], is_own: bool
) -> None:
    """For `--eval-only`: check that the held-out data is what the weights' own run held out.

    `is_own` says that the checkpoint belongs to the run in `OUTPUT_DIR`, in which case a difference
    is refused. Other weights may never have seen this data, so they only get a warning.
    """
    recorded = checkpoint.get("trainer", {}).get(_KEY, {})
    for name, dataset in datasets.items():
        before = recorded.get(f"DATASETS.VAL: {name}")
        if not before or before["samples"] == comm.decided_by_main(
            lambda: fingerprint(dataset).samples  # noqa: B023  (it is called at once)
        ):
            continue
        message = (
            f"{name} is not the data that was held out while these weights were trained, so it may "
            "include training samples."
        )
        if is_own:
            raise UserError(
                f"{message} Restore {TRAIN} and {holds_out(cfg)}, or name other data in "
                "DATASETS.TEST."
            )
        logger.warning("%s", message, extra=CAVEAT)


def _survey(cfg: CfgNode, train: Any, val: Mapping[str, Any], test: Mapping[str, Any]) -> Stored:
    sources = {
        split: to_plain(reads.peek(cfg.DATASETS, split)) for split in ("TRAIN", "VAL", "TEST")
    }
    trained = fingerprint(train, sources["TRAIN"])
    record = {TRAIN: trained.stored()}
    for split, datasets in ("VAL", val), ("TEST", test):
        for name, dataset in datasets.items():
            key, scored = f"DATASETS.{split}: {name}", fingerprint(dataset, sources[split])
            record[key] = scored.stored()
            _warn_of_overlap(key, (train, trained), (dataset, scored))
    return record


def _warn_of_overlap(
    key: str, train: tuple[Any, Fingerprint], scored: tuple[Any, Fingerprint]
) -> None:
    if len(shared := shared_samples(train[1], scored[1])):
        logger.warning(
            "%s: %d of its %d files, such as %s, are also trained on or are copies of training "
            "files, so its results are too good. Remove them from one side.",
            *(key, len(shared), scored[1].size, (paths_of(scored[0]) or ())[int(shared[0])]),
            extra=CAVEAT,
        )
    if None in (train[1].size, scored[1].size):
        return
    trained_groups, groups = groups_of([train[0]]), groups_of([scored[0]])
    if trained_groups is None or groups is None or trained_groups.dtype.kind != groups.dtype.kind:
        return
    if count := len(np.intersect1d(trained_groups, groups)):
        logger.warning(
            "%s: %d of its groups also have samples in %s, so its results may be too good. "
            "Keep each group on one side.",
            *(key, count, TRAIN),
            extra=CAVEAT,
        )


def _change(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    if before["size"] != now["size"]:
        return _resized(before["size"], now["size"])
    if before["samples"] != now["samples"]:
        return "has other samples, other labels or another order"
    if before["contents"] != now["contents"]:
        return "has files with other contents"
    if before["times"] != now["times"]:
        return "has files that were edited, or copied without their modification times"
    return ""


def _resized(before: int | None, now: int | None) -> str:
    return f"has {now} samples in place of {before}"
