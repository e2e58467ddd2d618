"""`toolkit sweep` on this machine."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from toolkit.cli import main
from toolkit.runs import RunFolder
from toolkit.testing.compare import run_difference

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def command(toy_file, tmp_path):
    root = str(tmp_path / "sweep")
    return lambda *words: ["sweep", "--config-file", str(toy_file), "OUTPUT_DIR", root, *words]


@pytest.fixture
def start():
    """Start a command in a new process, as a user would, so that its trials are forked."""
    started = []

    def run(argv, **env):
        options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | env}
        started.append(subprocess.Popen([sys.executable, "-m", "toolkit", *argv], **options))
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.wait()
        process.stdout.close()


def until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_same_weights(one, other):
    states = [torch.load(folder / "model_final.pth")["model"] for folder in (one, other)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_failing_trial_does_not_stop_the_rest(command, start, train, tmp_path, capsys):
    root = tmp_path / "sweep"
    sweep = start(command("SOLVER.IMS_PER_BATCH", "600,12", "SEED", "0,1"))
    output = sweep.communicate()[0]
    assert sweep.returncode == 1
    assert "2 failed, 2 finished" in output
    error = json.loads((root / "ims_per_batch=600,seed=1" / "status.json").read_text())["error"]
    assert "IMS_PER_BATCH" in error and error in output
    good = root / "ims_per_batch=12,seed=1"
    assert_same_weights(good, train("alone", "SEED", 1))

    assert main(["compare", str(root)]) == 0
    shown = capsys.readouterr()
    assert ["600", "failed", "0"] in [line.split() for line in shown.out.splitlines()]
    assert error in shown.err

    log = (good / "log.txt").read_text()
    assert main(command("SEED", "1,0", "solver.ims_per_batch", "12,600", "--dry-run")) == 0
    assert "2 finished, 2 to run" in capsys.readouterr().out
    assert (good / "log.txt").read_text() == log


def test_finished_trials_are_skipped_unless_the_config_changed(command, train, capsys):
    folders = [train(f"sweep/seed={seed}", "SEED", seed) for seed in (0, 1)]
    capsys.readouterr()
    assert main(command("SEED", "0,1")) == 0
    assert ": 2 finished." in capsys.readouterr().out
    assert not (folders[0] / "launch").exists()
    assert main(command("SEED", "0,1", "SOLVER.MAX_EPOCHS", "4", "--dry-run")) == 0
    output = capsys.readouterr().out
    assert "SOLVER.MAX_EPOCHS: 3 -> 4" in output and ": 2 to run." in output
    assert main(command("SEED", "0,1", "MODEL.ARGS.width", "5")) == 2
    assert "cannot change" in capsys.readouterr().err


def test_finished_trials_do_not_answer_for_other_weights(command, train, tmp_path, capsys):
    file = tmp_path / "start.pth"
    weights = torch.load(train("source") / "model_final.pth")["model"]
    torch.save(weights, file)
    train("sweep/seed=0", "MODEL.WEIGHTS", file)
    argv = command("SEED", "0,1", "MODEL.WEIGHTS", str(file), "--dry-run")
    assert main(argv) == 0 and "1 finished, 1 to run" in capsys.readouterr().out
    weights["out.bias"][0] += 1
    torch.save(weights, file)
    assert main(argv) == 2 and "WEIGHTS: replaced" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["MODEL.ARGS.width", "4,8,wide"], "Trial width=wide"),
        (["DATASETS.TEST", "toy_points_test,photos/test"], "does not exist"),
        (["SEED", "1"], "Nothing varies"),
        (["SEED", "0,1", "--time", "5"], "Add --slurm"),
        (["SOLVER.BASE_LR", "1,2", "--prune"], "needs validation data"),
        (["SEED", "0,1", "--eval-only"], "no finished trial"),
    ],
)
def test_nothing_starts_unless_all_is_well(command, tmp_path, capsys, words, message):
    assert main(command(*words)) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "sweep").exists()


def test_the_script_of_an_array(command, tmp_path, capsys):
    assert (
        main(command("SEED", "0,1,2", "--slurm", "--jobs", "2", "--dry-run", "--skip-check")) == 0
    )
    script = capsys.readouterr().out
    assert script.startswith("#!/bin/bash\n")
    assert "#SBATCH --array=0-2%2\n" in script
    assert script.count("/launch/config-") == 3
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_a_killed_sweep_leaves_no_process_and_resumes_exactly(command, start, train, tmp_path):
    argv = command("SEED", "0,1,2", "--jobs", "2", "DATALOADER.NUM_WORKERS", "1")
    folders = [tmp_path / "sweep" / f"seed={seed}" for seed in range(3)]
    sweep = start(argv, TOY_FAULT="hang@6")
    until(lambda: all((folder / "last_checkpoint").exists() for folder in folders[:2]))
    assert not (folders[2] / "status.json").exists()
    family = psutil.Process(sweep.pid).children(recursive=True)
    assert len(family) >= 4
    assert {tuple(process.cmdline()) for process in family} == {tuple(sweep.args)}  # all forked
    sweep.kill()
    until(lambda: not any(map(is_alive, family)))

    assert start(argv).wait() == 0
    for seed, folder in enumerate(folders):
        assert ("after 4 steps" in (folder / "log.txt").read_text()) == (seed < 2)
        assert_same_weights(folder, train(f"alone{seed}", "SEED", seed))


@pytest.mark.slow
def test_a_signal_saves_the_running_trials_and_starts_no_more(command, start, tmp_path):
    phase, root = tmp_path / "phase", tmp_path / "sweep"
    argv = command("SEED", "0,1", "--jobs", "1", "SOLVER.MAX_EPOCHS", "100000")
    sweep = start(argv, TOY_PHASE=str(phase))
    until(phase.exists)
    sweep.send_signal(signal.SIGTERM)
    assert "1 stopped, 1 not started" in sweep.communicate()[0]
    assert sweep.returncode == 75
    assert json.loads((root / "seed=0" / "status.json").read_text())["steps_saved"] > 0
    assert not (root / "seed=1" / "status.json").exists()


@pytest.mark.slow
def test_a_plugin_that_computes_at_import_does_not_hang_the_forks(command, start, tmp_path):
    plugin = tmp_path / "eager.py"
    plugin.write_text(
        "import torch\nfrom toolkit.engine import HOOK_REGISTRY, HookBase\n"
        "torch.ones(1 << 22).exp()\n"
        "@HOOK_REGISTRY.register()\n"
        "class Eager(HookBase):\n"
        "    def before_train(self): torch.ones(1 << 22).exp()\n"
    )
    argv = command("PLUGINS", str(plugin), "HOOKS", "Eager", "SEED", "0,1", "--jobs", "1")
    assert start(argv, OMP_NUM_THREADS="2").wait(240) == 0
    assert "with 2 thread(s)" in (tmp_path / "sweep" / "seed=0" / "env.yaml").read_text()


@pytest.mark.slow
def test_trials_of_two_ranks_in_new_processes(command, tmp_path):
    """This process has used torch, so it cannot be forked."""
    (tmp_path / "one.sweep.yaml").write_text(f"CONFIG: {command()[2]}\nGRID: {{SEED: [3]}}\n")
    assert main(command("--config-file", str(tmp_path / "one.sweep.yaml"), "--num-gpus", "2")) == 0
    assert "world size: 2" in (tmp_path / "sweep" / "seed=3" / "env.yaml").read_text()


@pytest.mark.parametrize("flags", [[], ["--slurm", "--dry-run"]])
def test_a_mistake_that_only_a_start_shows_is_refused_once(command, start, tmp_path, capfd, flags):
    plugin = tmp_path / "needy.py"
    plugin.write_text(
        "from toolkit.evaluation import EVALUATOR_REGISTRY, Evaluator\n"
        "@EVALUATOR_REGISTRY.register()\n"
        "class Needy(Evaluator):\n"
        "    def __init__(self, num_labels: int): ...\n"
    )
    words = ["PLUGINS", str(plugin), "TEST.EVALUATORS", "Needy", "SEED", "0,1,2", *flags]
    assert start(command(*words)).wait() == 2
    assert capfd.readouterr().err.count("needs the argument num_labels") == 1
    assert not (tmp_path / "sweep").exists()


def test_a_second_test_set_becomes_a_column(command, start, train, tmp_path, capsys):
    other = "{NAME: toy_points_train, ARGS: {seed: 5, noisy: false}}"
    folders = [train(f"sweep/seed={seed}", "SEED", seed) for seed in (0, 1)]
    scores = [
        RunFolder(train(f"alone{s}", "SEED", s, "DATASETS.TEST", other)).results() for s in (0, 1)
    ]
    before = (folders[0] / "results.json").read_text()
    assert start(command("SEED", "0,1,2", "--eval-only", "DATASETS.TEST", other)).wait() == 0
    assert (folders[0] / "results.json").read_text() == before
    assert not (tmp_path / "sweep" / "seed=2").exists()

    def columns():
        capsys.readouterr()
        assert main(["compare", str(tmp_path / "sweep"), "--format", "json"]) == 0
        return json.loads(capsys.readouterr().out)["rows"][0]["metrics"]

    mean = sum(each["toy_points_train"]["accuracy"] for each in scores) / 2
    assert list(columns()) == ["toy_points_test/accuracy", "toy_points_train/accuracy"]
    assert columns()["toy_points_train/accuracy"]["mean"] == pytest.approx(mean)
    train("sweep/seed=0", "SOLVER.MAX_EPOCHS", 4)  # Its evaluation is of weights that are gone.
    capsys.readouterr()
    assert main(["compare", str(folders[0])]) == 0
    assert "toy_points_train" not in capsys.readouterr().out


@pytest.mark.slow
def test_pruning_keeps_the_bits_whatever_the_jobs_and_interruptions(
    command, start, train, tmp_path
):
    rates, seeds = [0.0001, 0.003, 0.03, 0.3], [0, 1]
    shared = ["DATASETS.VAL", "toy_points_test", "DATASETS.TEST.0.seed", "2"]
    shared += ["TEST.BEST_METRIC", "loss", "SOLVER.MAX_EPOCHS", "5"]
    words = ["--prune", "SOLVER.BASE_LR", ",".join(map(str, rates)), "SEED", "0,1", *shared]
    words += ["NUM_THREADS", "1"]
    assert start(command(*words, "--jobs", "2")).wait() == 0
    broken = command(*words, "--jobs", "1", "OUTPUT_DIR", str(tmp_path / "broken"))
    assert start(broken, TOY_FAULT="SIGTERM>launcher@7").wait() == 75
    assert start(broken).wait() == 0

    def stored(root, rate, seed):
        return RunFolder(tmp_path / root / f"base_lr={rate},seed={seed}")

    alive = rates
    for rung, steps in ("25%", 5), ("50%", 10):
        sums = {r: sum(stored("sweep", r, s).stops()[rung]["score"] for s in seeds) for r in alive}
        ranked, half = sorted(alive, key=sums.get, reverse=True), len(alive) // 2
        alive, lost = ranked[:half], ranked[half:]
        for root, rate, seed in itertools.product(["sweep", "broken"], lost, seeds):
            status = stored(root, rate, seed).status()
            assert (status["state"], status["steps_saved"]) == ("pruned", steps)
    for seed in seeds:
        alone = train(
            f"alone{seed}", "SOLVER.BASE_LR", *alive, "SEED", seed, *shared, "NUM_THREADS", 1
        )
        for root in "sweep", "broken":
            assert run_difference(alone, stored(root, *alive, seed).path) is None


@pytest.mark.slow
def test_pruning_trials_of_two_ranks(command, start, toy_file, tmp_path):
    shared = ["DATASETS.VAL", "toy_points_test", "TEST.BEST_METRIC", "loss", "NUM_THREADS", "1"]
    shared += ["DATASETS.TEST.0.seed", "2"]
    shared += ["SOLVER.MAX_EPOCHS", "5", "TEST.EVAL_PERIOD", "5", "--num-gpus", "2"]
    assert start(command("--prune", "SOLVER.BASE_LR", "0,0.0001,0.05,1e30", *shared)).wait() == 1
    folders = [RunFolder(path) for path in sorted(tmp_path.glob("sweep/base_lr=*"))]
    ends = {each.path.name[8:]: (each.status()["state"], sorted(each.stops())) for each in folders}
    assert ends == {
        "0": ("pruned", ["25%"]),
        "0.0001": ("pruned", ["25%", "50%"]),
        "0.05": ("finished", ["25%", "50%"]),
        "1e+30": ("failed", []),
    }
    assert [each.status()["steps_saved"] for each in folders[:3]] == [5, 10, 20]
    assert "loss is nan" in folders[3].status()["error"]
    alone = ["train", "--config-file", toy_file, "OUTPUT_DIR", tmp_path / "alone"]
    assert start([*alone, "SOLVER.BASE_LR", "0.05", *shared]).wait() == 0
    assert (folders[2].path / "log.txt.rank1").exists()
    assert run_difference(tmp_path / "alone", folders[2].path) is None
    rows = map(json.loads, (tmp_path / "alone" / "metrics.json").read_text().splitlines())
    losses = {row["iteration"]: row.get("toy_points_test/loss") for row in rows}
    assert folders[2].stops() == {"25%": {"score": -losses[4]}, "50%": {"score": -losses[9]}}
