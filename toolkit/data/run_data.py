"""`RunData`: a run's training data, split once, and the record of it that checkpoints keep."""

import copy
import glob
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch

from toolkit.checkpoint.migrations import redraw_split
from toolkit.config import CfgNode, reads
from toolkit.utils import CheckpointState, Results, UserError, comm, log_caveat, logger, seeding

from . import splits
from .identity import Without, part_ids, sample_ids
from .index import DatasetLike, Datasets, MapDataset, index_of, is_map_dataset
from .subsets import select

TRAIN = "DATASETS.TRAIN"
HELD_OUT = "held_out"
UNSEEN = "/unseen"

_HELD_OUT_KEY = f"DATASETS.VAL: {HELD_OUT}"
_SPLIT_KEYS = ("VAL_FRACTION", "FOLDS", "FOLD", "SPLIT_SEED")

Record = dict[str, Any]


@contextmanager
def building_data(cfg: CfgNode, split: str) -> Iterator[None]:
    """Build the data of `split` as the trainer does. Every rank must enter this context.

    The main process goes first, so that files are downloaded once. The random numbers inside depend
    only on `SEED` and `split`, so that every rank builds the same data.
    """
    with comm.main_process_first(), seeding.isolated_rng(seeding.derive_seed(cfg.SEED, split)):
        yield


class RunData:
    """A run's training data and its held-out part, which are built when they are first used.

    Every rank must use the same members at the same time, and not inside `main_process_first`.

    Args:
        cfg: the run's config.
        kind: the task's class, whose `split_strata` the split balances.
        build: a function from the config to all of `DATASETS.TRAIN` as one dataset.
        checkpoint: the checkpoint that is resumed or scored, if any. The samples that its run held
            out are held out again.
        is_own: whether the checkpoint is of the run in `OUTPUT_DIR`. A branch of another run may
            train on other data, and another run's weights may be scored on another split.

    Attributes:
        is_new: whether there is no earlier run's record.
        inherited: the record of the run whose weights a new run starts from, or `{}`. What that run
            was trained on counts as trained on.
    """

    def __init__(
        self,
        cfg: CfgNode,
        kind: type[Any],
        build: Callable[[CfgNode], Any],
        checkpoint: CheckpointState | None = None,
        is_own: bool = True,
    ) -> None:
        self._cfg = cfg
        self._kind = kind
        self._build = build
        self._is_own = is_own
        self._stored = record_in(checkpoint or {})
        self._stored_keys = checkpoint["config"]["DATASETS"] if checkpoint else {}
        self._state: Record = {}
        self.is_new = not self._stored
        self.inherited: Record = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the data out of a task that is copied or pickled."""
        return RunData, (self._cfg, self._kind, self._kind.build_train_dataset)

    @property
    def train(self) -> Any:
        """The dataset to train on, or None if `DATASETS.TRAIN` is empty."""
        return self._parts[0]

    @property
    def held_out(self) -> MapDataset | None:
        """The dataset that `DATASETS.VAL_FRACTION` or `FOLDS` holds out, or None."""
        return self._parts[1] if splits.holds_out(self._cfg) else None

    @cached_property
    def _parts(self) -> tuple[Any, MapDataset | None]:
        with building_data(self._cfg, "TRAIN"):
            dataset = self._build(self._cfg)
        if dataset is None or not splits.holds_out(self._cfg):
            return dataset, None
        rows = comm.decided_by_main(lambda: self._held_out_rows(dataset))
        self._state[HELD_OUT] = torch.from_numpy(rows)
        return splits.split_at(dataset, rows) if len(rows) else (dataset, None)

    def _held_out_rows(self, dataset: Any) -> np.ndarray:
        """Return the stored rows if they still mean the same samples, and else draw new ones."""
        data = self._cfg.DATASETS
        rows = self._stored.get(HELD_OUT)
        change = "is split by other settings"
        if rows is not None and all(data[k] == self._stored_keys.get(k, 0) for k in _SPLIT_KEYS):
            if isinstance(rows, dict):  # An older checkpoint has no rows.
                rows = redraw_split(self._stored, dataset, self._kind, splits, data)
            rows = np.asarray(rows)
            before = self._stored["datasets"]
            change = _change({"size": before[TRAIN]["size"] + len(rows)}, {"size": len(dataset)})
            if not change:
                train, held_out = splits.split_at(dataset, rows)
                for key, part in (TRAIN, train), (_HELD_OUT_KEY, held_out):
                    change = change or _change(before.get(key, {}), self._fingerprint(key, part))
            if not change:
                return rows
        if self._stored and self._is_own:
            raise _changed(
                f"{TRAIN} {change}. {splits.holds_out(self._cfg)} would now hold out other "
                "samples, some of which have been trained on."
            )
        return splits.held_out_rows(self._cfg, dataset, self._kind.split_strata(dataset))

    # The record

    def record(self, val: Datasets, test: Datasets) -> None:
        """Make the record for a run's checkpoints, and compare it with the resumed checkpoint's.

        Raises:
            UserError: if the validation data has changed, or the training data of the run itself.
        """
        datasets = {TRAIN: self.train}
        datasets |= {f"DATASETS.VAL: {name}": dataset for name, dataset in val.items()}
        datasets |= {f"DATASETS.TEST: {name}": dataset for name, dataset in test.items()}
        now = self._state["datasets"] = comm.decided_by_main(lambda: self._survey(datasets))
        trained_on = self._stored.get("trained_on")
        if trained_on is None or self._stored["datasets"][TRAIN] != now[TRAIN]:
            trained_on = _trained_on(self.train, trained_on or self.inherited.get("trained_on"))
        self._state["trained_on"] = trained_on

    @property
    def tests_changed(self) -> bool:
        """Whether `record` found other test data than the resumed checkpoint was scored on."""
        before = self._stored["datasets"]
        now = self._state["datasets"]
        # The record of an older run does not list every dataset.
        has_others = "samples" in before[TRAIN] and before.keys() != now.keys()
        return has_others or any(_change(before.get(key, {}), now[key]) for key in now)

    def state_dict(self) -> Record:
        return self._state

    def _survey(self, datasets: Datasets) -> dict[str, Record]:
        now = {key: self._fingerprint(key, dataset) for key, dataset in datasets.items()}
        for key, before in self._stored.get("datasets", {}).items():
            if key not in now or key.startswith("DATASETS.TEST"):
                continue
            change = _change(before, now[key])
            if change and key == TRAIN and not self._is_own and self.held_out is None:
                logger.info("%s %s, which the branch trains on from here.", key, change)
            elif change:
                raise _changed(f"{key} {change}.")
            elif before.get("times", now[key]["times"]) != now[key]["times"]:
                log_caveat(
                    "Since this run began, %s has files that were edited, or copied without their "
                    "modification times. Their names and sizes are the same.",
                    key,
                )
        _warn_of_shared_groups(datasets)
        return now

    def _fingerprint(self, key: str, dataset: object) -> Record:
        setting = "TRAIN" if key == _HELD_OUT_KEY else re.split("[.:]", key)[1]
        return index_of(dataset).fingerprint(_named_files(reads.peek(self._cfg.DATASETS, setting)))

    # Overlap

    def with_overlap(
        self,
        results: Results,
        datasets: Datasets,
        score: Callable[[Datasets], Results],
        limit: int | None,
    ) -> Results:
        """Add to final results how much of each dataset was trained on, and the rest's metrics.

        Args:
            results: the metrics by dataset name.
            datasets: the datasets, by the same names.
            score: a function from datasets by name to their results, with the reported weights.
            limit: the number of samples at the start of each dataset that were scored, or None.

        Returns:
            The results with `num_trained_on` and an entry `NAME/unseen` where they apply. If only a
            part was compared, `num_compared` counts this dataset's samples in the comparison, and
            `num_train_compared` those of the training data.
        """
        results = dict(results)
        trained_on = self._state.get("trained_on") or self._stored.get("trained_on")
        for name, dataset in datasets.items():
            if name not in results or dataset is None:
                continue
            trained_on = trained_on or comm.decided_by_main(self._trained_on_by_config)
            ids = _ids_on_all_ranks(dataset)[:, :limit]
            is_seen = np.asarray(np.isin(ids, trained_on["ids"]).any(0))
            rows, parts = part_ids(dataset, ids)
            is_seen[rows[np.isin(parts, trained_on["ids"])]] = True
            own = results[name] = dict(results[name])
            if is_seen.any():
                own["num_trained_on"] = int(is_seen.sum())
            if is_seen.all():
                continue
            if not ids[0].all():
                own["num_compared"] = int(np.count_nonzero(ids[0]))
            if trained_on["count_if_partial"] is not None:
                own["num_train_compared"] = trained_on["count_if_partial"]
            if not is_seen.any():
                continue
            if is_map_dataset(dataset):
                rest: DatasetLike = select(dataset, np.flatnonzero(~is_seen))
            else:
                rest = Without(dataset, ids[0, is_seen])
            try:
                results[name + UNSEEN] = score({name + UNSEEN: rest})[name + UNSEEN]
            except (UserError, ValueError) as error:
                # A metric may need more samples or classes than are left.
                logger.info("The rest of %s cannot be scored alone: %s", name, error)
        return results

    def _trained_on_by_config(self) -> Record:
        """For weights that come with no record, take the config's training data for theirs."""
        try:
            with comm.alone():
                if self.train is not None or not self._kind.needs_data:
                    return _trained_on(self.train)
        except (UserError, OSError) as error:
            logger.info("The training data cannot be compared with the scored data: %s", error)
        return {"ids": [], "count_if_partial": 0}


def record_in(checkpoint: CheckpointState) -> Record:
    """Return a copy of a checkpoint's record, because its tensors may be mapped from the file."""
    return copy.deepcopy(checkpoint.get("trainer", {}).get("data", {}))


def _trained_on(dataset: DatasetLike | None, earlier: Record | None = None) -> Record:
    """Return the numbers that identify a dataset's samples, together with any `earlier` ones."""
    ids = _ids_on_all_ranks([] if dataset is None else dataset)
    own = np.append(ids[ids != 0], part_ids(dataset, ids)[1])
    known = np.union1d(own, earlier["ids"] if earlier else ids[0, :0])
    count = None if ids[0].all() else int(np.count_nonzero(ids[0]))
    return {"ids": torch.from_numpy(known), "count_if_partial": count}


def _ids_on_all_ranks(dataset: DatasetLike) -> np.ndarray:
    if is_map_dataset(dataset):
        return comm.decided_by_main(lambda: sample_ids(dataset))
    # A stream may give each rank its own samples, or all ranks the same ones.
    ids, *others = comm.all_gather(sample_ids(dataset))
    new = [each[:, ~np.isin(each[0], ids[0])] for each in others]
    return np.hstack([ids, *new])


def _change(before: Record, now: Record) -> str:
    """Describe how a dataset has changed. The record of an older run lacks some of the values."""
    texts = {
        "size": f"has {now['size']} samples in place of {before.get('size')}",
        "samples": "has other samples, other labels or another order",
        "contents": "has files with other contents",
    }
    for name, text in texts.items():
        if name in before and before[name] != now[name]:
            return text
    return ""


def _changed(change: str) -> UserError:
    return UserError(
        f"The data has changed since this run began: {change} Restore it. To train on from these "
        "weights with other data, set MODEL.WEIGHTS to them and use another OUTPUT_DIR."
    )


def _named_files(source: object) -> Iterator[str]:
    if isinstance(source, Mapping):
        source = list(source.values())
    if isinstance(source, list | tuple):
        for each in source:
            yield from _named_files(each)
    elif isinstance(source, str) and os.sep in source and "://" not in source:
        # Shards are often named like `data-{000..127}.tar`, which `data-*.tar` finds.
        head, brace, tail = source.partition("{")
        pattern = f"{head}*{tail.rpartition('}')[2]}" if brace else head
        found = glob.glob(os.path.join(pattern, "*") if os.path.isdir(pattern) else pattern)
        yield from sorted(filter(os.path.isfile, found))


def _warn_of_shared_groups(datasets: Datasets) -> None:
    groups = {key: index_of(dataset).groups for key, dataset in datasets.items()}
    trained = groups.pop(TRAIN)
    for key, own in groups.items():
        if trained is None or own is None or own.dtype.kind != trained.dtype.kind:
            continue
        count = len(np.intersect1d(trained, own))
        if count:
            log_caveat(
                "%s: %d of its groups also have samples in %s, so its results may be too good. "
                "Keep each group on one side.",
                key,
                count,
                TRAIN,
            )
