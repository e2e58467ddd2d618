"""Reads every kind of stream on two real ranks, and writes down the samples that each one saw."""

import itertools
import json
import sys
from pathlib import Path

import kinds

from toolkit.data import BatchPlan, StreamLoader, eval_batches
from toolkit.engine import launch
from toolkit.utils import UserError, comm


def trained(stream, steps, **plan):
    each = itertools.islice(StreamLoader(stream, BatchPlan(16, **plan)).steps(0), steps)
    return [number for (chunk,) in each for number in chunk.batch["number"].tolist()]


def scored(stream, **plan):
    batches = comm.interruptible(eval_batches(stream, BatchPlan(16, test_batch_size=5, **plan)))
    return [number for batch in batches for number in batch["number"].tolist()]


def main(folder, start_method):
    seen = {}
    if start_method == "spawn":
        seen["spawn"] = trained(kinds.ByRankAndWorker(), 3, num_workers=1, start_method="spawn")
    else:
        for name, build in (kinds.KINDS | kinds.UNSPLITTABLE).items():
            stream, steps = build(folder), 3 if name in kinds.KINDS else 6
            seen[f"{name}/0"] = trained(stream, steps)
            seen[f"{name}/2"] = trained(stream, steps, num_workers=2, start_method="fork")
            seen[f"{name}/scored"] = scored(stream)
            seen[f"{name}/capped"] = scored(stream, max_test_samples=7)
        try:
            trained(kinds.web(folder, urls=kinds.files(folder, 4, "tar")[comm.get_rank() :: 2]), 1)
        except UserError as error:
            seen["refusal"] = [str(error)]
        try:
            trained(kinds.Unseeded(), 1)
        except UserError as error:
            seen["unseeded"] = [str(error)]
        seen["unseeded/scored"] = scored(kinds.Unseeded())
    Path(folder, f"{start_method}{comm.get_rank()}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    launch(main, 2, args=tuple(sys.argv[1:]), start_method="fork")
