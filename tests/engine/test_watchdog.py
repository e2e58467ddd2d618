"""Real jobs that are stuck, and real jobs that are only slow. They mostly sleep, side by side."""

import pytest

from toolkit.runs import read_status


@pytest.fixture
def stalled(job, toy_file):
    def start(name, stall, *opts, procs=1, timeout=1):
        opts = ["PLUGINS", toy_file.with_name("stalls.py"), *opts, "SOLVER.MAX_ITER", 4]
        opts += ["DATASETS.TRAIN", "stalling_points", "DISTRIBUTED.TIMEOUT", timeout]
        return job(name, *opts, procs=procs, env={"STALL": stall})

    return start


def test_a_single_process_that_is_stuck_ends_with_its_stack(stalled, tmp_path):
    jobs = {
        "build": stalled("build", "poll@build@0"),
        "step": stalled("step", "deadlock@item@0"),
        "worker": stalled("worker", "deadlock@item@0", "DATALOADER.NUM_WORKERS", 1, timeout=3),
    }
    for name, each in jobs.items():
        report = each.wait(1).output.partition("error: The run hung")[2]
        assert ("in map_in_workers" if name == "worker" else "in stall") in report
        assert "The run hung" in read_status(tmp_path / name)["error"]
    assert "in stall" in (tmp_path / "step" / "log.txt").read_text()


def test_slow_work_only_gets_a_note(stalled):
    jobs = [
        stalled("compute", "compute@item@0"),
        stalled("crawl", "crawl@build@0"),
        stalled("download", "download@build@0"),
    ]
    for each in jobs:
        assert "has finished no step for 1 s" in each.wait().output


@pytest.mark.slow
def test_ranks_wait_for_one_that_builds_slowly(stalled, tmp_path, toy_file):
    (tmp_path / "slower.py").write_text("import stalls\nstalls.SLOW_S = 24\n")
    plugins = f"[{toy_file.with_name('stalls.py')}, {tmp_path / 'slower.py'}]"
    stalled("run", "crawl@build@0", "PLUGINS", plugins, procs=2, timeout=6).wait()


@pytest.mark.slow
def test_ranks_wait_for_a_slow_disk(job, tmp_path):
    (tmp_path / "slow_disk.py").write_text(
        "import time, torch\n"
        "def save(*args, real=torch.save, delays=[12], **options):\n"
        "    time.sleep(delays.pop() if delays and hasattr(args[1], 'crc') else 0)\n"
        "    real(*args, **options)\n"
        "torch.save = save\n"
    )
    opts = ["PLUGINS", tmp_path / "slow_disk.py", "CHECKPOINT.BACKGROUND", False]
    output = job("run", *opts, "DISTRIBUTED.TIMEOUT", 6, procs=2).wait().output
    assert "rank 0 has finished no step for 6 s" in output


@pytest.mark.slow
def test_any_stuck_rank_ends_the_job(stalled, tmp_path):
    cases = ["deadlock@build@0", "freeze@build@0", "spin@item@1", "hold the GIL@item@1"]
    jobs = [stalled(str(index), case, procs=2, timeout=6) for index, case in enumerate(cases)]
    for index, (case, each) in enumerate(zip(cases, jobs, strict=True)):
        rank = int(case[-1])
        report = each.wait(1).output.rpartition("note:")[2]
        assert f"Rank {rank} hung" in report and "in stall" in report, report
        assert f"The stack of rank {1 - rank}, waiting" in report
        assert f"Rank {rank} hung" in read_status(tmp_path / str(index))["error"]
