import collections
import io
import itertools
import json
import logging
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from toolkit.checkpoint.migrations import upgrade
from toolkit.config.plugins import load_plugin
from toolkit.data import BatchPlan, StreamLoader
from toolkit.data.stream.fingerprints import fingerprint
from toolkit.testing import run_difference

HERE = Path(__file__).parent / "streams"
kinds = load_plugin(str(HERE / "kinds.py"))
ALL = list(range(kinds.SIZE))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    kinds.write_files(folder)
    return folder


def on_two_ranks(folder, start_method):
    command = [sys.executable, HERE / "on_two_ranks.py", folder, start_method]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    ranks = [json.loads((folder / f"{start_method}{rank}.json").read_text()) for rank in range(2)]
    return {key: sorted(ranks[0][key] + ranks[1][key]) for key in ranks[0]}, result.stderr


def numbers(loader, start, count):
    steps = itertools.islice(loader.steps(start), count)
    return [number for step in steps for chunk in step for number in chunk.batch["number"].tolist()]


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def broken(build, plan, stops):
    """The samples of a run that is stopped at each of these steps, and its last state."""
    seen, state = [], None
    for start, stop in itertools.pairwise([0, *stops]):
        loader = StreamLoader(build(), plan)
        if state:
            loader.load_state_dict(state)
        seen += numbers(loader, start, stop - start)
        state = stored(loader.state_dict())
    return seen, state


@pytest.mark.slow
def test_two_ranks_train_on_and_score_every_sample_once(folder):
    seen, _ = on_two_ranks(folder, "fork")
    uses = "0", "2", "scored"
    assert [
        f"{kind}/{use}" for kind in kinds.KINDS for use in uses if seen[f"{kind}/{use}"] != ALL
    ] == []
    assert [kind for kind in kinds.KINDS if len(set(seen[f"{kind}/capped"])) != 7] == []
    for kind in kinds.UNSPLITTABLE:
        assert seen[f"{kind}/0"] == seen[f"{kind}/2"] == sorted(2 * ALL)
        assert seen[f"{kind}/scored"] == ALL
    assert "splits_by_rank = True" in seen["unseeded"][0] and seen["unseeded/scored"] == ALL
    assert "nodesplitter=None" in seen["refusal"][0]


@pytest.mark.slow
def test_a_spawned_worker_knows_its_rank(folder):
    assert on_two_ranks(folder, "spawn")[0] == {"spawn": ALL}


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_each_pass_has_every_sample_once_and_resume_is_exact(kind, folder, caplog):
    def build():
        return kinds.KINDS[kind](folder)

    plan = BatchPlan(5)
    whole, _ = broken(build, plan, [30])
    assert [sorted(whole[first : first + 48]) for first in (0, 48, 96)] == [ALL] * 3
    assert broken(build, plan, [4, 5, 10, 23, 30])[0] == whole
    assert "differs from an unbroken one" not in caplog.text


@pytest.mark.parametrize("kind", ["plain", "by worker", "web shuffled", "hf", "counts its passes"])
def test_uneven_readers_give_whole_passes_and_resume_on_any_number_of_workers(kind, folder):
    """Three readers share four files, and no reader's length is a multiple of the batch size."""

    def build():
        return kinds.KINDS[kind](folder)

    whole, state = broken(build, BatchPlan(7, num_workers=3), [21])
    assert [sorted(whole[first : first + 48]) for first in (0, 48, 96)] == [ALL] * 3
    seen, state_so_far = broken(build, BatchPlan(7, num_workers=3), [1])
    for step in range(1, 21):
        loader = StreamLoader(build(), BatchPlan(7, num_workers=2 if step == 9 else 0))
        loader.load_state_dict(state_so_far)
        seen += numbers(loader, step, 1)
        state_so_far = stored(loader.state_dict())
    assert seen == whole
    assert kind == "hf" or state_so_far == state


def test_a_stream_shorter_than_a_step_fills_it():
    class Three(kinds.Plain):
        def numbers(self):
            return range(3)

    seen = numbers(StreamLoader(Three(), BatchPlan(8, num_workers=2)), 0, 3)
    assert collections.Counter(seen) == {0: 8, 1: 8, 2: 8}


def test_ranks_with_more_rows_get_more_of_the_stream():
    plans = [BatchPlan(8, rank=rank, world_size=3) for rank in range(3)]
    assert sorted(n for p in plans for n in numbers(StreamLoader(kinds.Plain(), p), 0, 6)) == ALL


def test_a_webdataset_is_shuffled_anew_for_each_pass_and_seed(folder):
    stream = kinds.KINDS["web shuffled"](folder)
    first, other = (numbers(StreamLoader(stream, BatchPlan(48, seed=s)), 0, 2) for s in (0, 1))
    assert len({tuple(first[:48]), tuple(first[48:]), tuple(other[:48]), tuple(ALL)}) == 4


def test_a_resampled_webdataset_resumes_exactly(folder):
    def build():
        return kinds.web(folder, resampled=True).shuffle(16).with_epoch(40)

    assert broken(build, BatchPlan(6), [3, 9, 20])[0] == broken(build, BatchPlan(6), [20])[0]


@pytest.mark.parametrize(
    ("kind", "told"),
    [
        ("hf", None),
        ("hf shuffled", "such as a shuffle buffer."),
        ("web", "reads 16 items again"),
    ],
)
def test_only_a_stream_without_a_whole_state_is_replayed(kind, told, folder, caplog):
    caplog.set_level(logging.INFO, "toolkit")
    broken(lambda: kinds.KINDS[kind](folder), BatchPlan(4), [4, 12])
    assert ("replay" in caplog.text) == bool(told)
    assert not told or (told in caplog.text and "The replay read 16 items, and took" in caplog.text)


def test_a_stream_that_cannot_be_replayed_is_warned_of(caplog):
    seen, _ = broken(kinds.Unseeded, BatchPlan(4), [16, 36])
    assert sorted(seen[96:]) == ALL
    (warning,) = caplog.records
    assert warning.caveat and "differs from an unbroken one" in warning.message


def test_changed_data_is_noticed_on_resume(caplog):
    class Changed(kinds.Plain):
        def numbers(self):
            return [*range(11), 40, *range(12, 48)]

    _, state = broken(kinds.Plain, BatchPlan(4), [6])
    loader = StreamLoader(Changed(), BatchPlan(4))
    loader.load_state_dict(state)
    numbers(loader, 6, 1)
    assert "its data has changed" in caplog.text


def test_a_position_of_the_first_release_begins_a_new_pass():
    """One reader was at its fourth pass's eleventh item, and the other had yet to begin."""
    position = {"world_size": 1, "lanes": [{"lap": 3, "read": 11}, None]}
    state = torch.load(HERE.parents[1] / "fixtures/format_1/finished/model_final.pth")
    state["trainer"]["ranks"][0]["loader"] = {"web": position}
    upgrade(state)
    loader = StreamLoader(kinds.Plain(), BatchPlan(8))
    loader.load_state_dict(state["trainer"]["ranks"][0]["loader"]["web"])
    assert numbers(loader, 6, 6) == ALL
    assert loader.state_dict()["readers"][0]["epoch"] == 4


def test_fingerprints_follow_content_alone():
    table, word = torch.arange(12.0).view(3, 4), "".join(random.choices("a", k=3))
    assert fingerprint([table[1], word, word]) == fingerprint([table[1].clone(), word, "aaa"])
    assert fingerprint(table[1]) != fingerprint(table[2])
    assert fingerprint(table.bfloat16()) == fingerprint(table.bfloat16())
    unreadable = (n for n in ())
    assert fingerprint(unreadable) != fingerprint(unreadable)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "workers"), [("hf shuffled", 0), ("web shuffled", 2)])
def test_a_job_of_two_processes_resumes_to_the_same_bits(kind, workers, job, folder, tmp_path):
    stream = json.dumps([{"NAME": "stream_of_kind", "ARGS": {"kind": kind, "folder": str(folder)}}])
    opts = [
        "PLUGINS",
        json.dumps([str(HERE.parents[1] / "toy" / "toy.py"), str(HERE / "kinds.py")]),
    ]
    opts += ["DATASETS.TRAIN", stream, "DATASETS.TEST", stream, "TEST.EVALUATORS", "classification"]
    opts += ["SOLVER.MAX_ITER", 12, "SOLVER.IMS_PER_BATCH", 4, "TEST.EVAL_PERIOD", 0]
    opts += ["DATALOADER.NUM_WORKERS", workers]
    job("whole", *opts, procs=2).wait()
    job("broken", *opts, procs=2, fault="SIGTERM@7@1").wait(75)
    assert "The replay read" in job("broken", *opts, procs=2).wait().output
    assert run_difference(tmp_path / "whole", tmp_path / "broken") is None
    results = json.loads((tmp_path / "whole" / "results.json").read_text())
    assert results["stream_of_kind"]["num_samples"] == 48
