"""`MODEL.CAPTURE`: on the stand-in's graphs everywhere, and on CUDA's where there is a GPU."""

import os
from pathlib import Path

import pytest
import torch

from toolkit.checkpoint import read_checkpoint
from toolkit.runs import read_rows
from toolkit.testing import run_difference

HERE = Path(__file__).parent
CAPTURED = "The step is now one graph"
STEPS = 16

on_both = pytest.mark.parametrize(
    "target",
    [pytest.param("standin", marks=pytest.mark.slow), pytest.param("gpu", marks=pytest.mark.gpu)],
)


@pytest.fixture
def run(job, tmp_path, target):
    """Train with a warm-up, a schedule, EMA, BatchNorm, dropout and a validation in each epoch."""

    def start(name, *opts, status=0, action="", recipe=None, **env):
        words = ["MODEL.DEVICE", "auto", "MODEL.CAPTURE", True, "SOLVER.MAX_ITER", STEPS, "SEED", 1]
        if target == "standin" or os.environ.get("TEST_ON_STAND_IN"):
            words += ["PLUGINS", HERE / "graphs.py"]
        if recipe:
            env["TOOLKIT_CACHE"] = str(tmp_path / "cache")
            job(name, *words, *opts, config=recipe, env=env).wait(status)
        else:
            words += ["PLUGINS", HERE / "capture_cases.py", "MODEL", "case"]
            # The first validation sets attributes of the task, which would cause a new capture.
            words += ["TEST.EVAL_FIRST", True]
            words += ["HOOKS", f"{{NAME: steer, ARGS: {{action: '{action}'}}}}"]
            job(name, *words, *opts, env=env).wait(status)
        return tmp_path / name

    return start


def log_of(folder):
    return (folder / "log.txt").read_text()


def replayed_steps(folder):
    """The steps in which Python did not run the model."""
    calls = (folder / "calls.txt").read_text().split()
    return [step for step, count in enumerate(calls) if count == "0"]


def assert_alike(first, second, tolerance=1e-4):
    weights = [read_checkpoint(each / "model_final.pth")["model"] for each in (first, second)]
    torch.testing.assert_close(*weights, atol=tolerance, rtol=tolerance)
    for ours, theirs in zip(read_rows(first), read_rows(second), strict=True):
        assert ours.keys() == theirs.keys()
        for name in ours.keys() & {"loss", "grad_norm", "lr", "largest", "gradient", "outputs"}:
            assert ours[name] == pytest.approx(theirs[name], abs=10 * tolerance), name


SETTINGS = {
    "adamw": ["SOLVER.CLIP_GRAD_NORM", 0.5],
    "sgd in chunks": ["SOLVER.OPTIMIZER", "sgd", "SOLVER.ACCUMULATION_STEPS", 3],
    "muon in bfloat16": ["SOLVER.OPTIMIZER", "muon", "SOLVER.AMP.ENABLED", True],
}


@on_both
@pytest.mark.parametrize("opts", SETTINGS.values(), ids=SETTINGS)
def test_replayed_eager_and_resumed_steps_give_the_same_bits(run, opts):
    whole, eager = run("whole", *opts), run("eager", *opts, CASE_EAGER="1")
    assert replayed_steps(whole) == list(range(4, STEPS))
    assert replayed_steps(eager) == []
    assert run_difference(whole, eager) is None
    run("broken", *opts, status=75, CASE_STOP="6")
    assert run_difference(whole, run("broken", *opts)) is None
    assert {5, 15} <= set(replayed_steps(whole.with_name("broken")))


@on_both
def test_it_trains_as_the_default_does_and_follows_changes(run):
    """A hook changes the dropout at step 8, and a layer stops training at step 12."""
    opts = ["SOLVER.OPTIMIZER", "sgd", "SOLVER.GROUPS", "[{NAME: a, MATCH: [twins], STOP: 12}]"]
    captured = run("captured", *opts, action="dropout")
    default = run("default", *opts, "MODEL.CAPTURE", "auto", action="dropout")
    assert replayed_steps(captured) == [4, 5, 6, 7, 11, 15]
    assert replayed_steps(default) == [] and "eager" not in log_of(default)
    assert_alike(captured, default)


@on_both
def test_a_replayed_step_that_is_not_finite_ends_the_run(run):
    folder = run("run", action="nan", status=2)
    assert 7 in replayed_steps(folder) and "data of step 7 has a NaN" in log_of(folder)


@on_both
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("wait", "it waits for the device"),
        ("counter", "Python changes an attribute"),
        ("host numbers", "it draws random numbers on the host"),
        ("step", "it reads the task's `step` or `epoch`"),
        ("copy", "Cannot copy between CPU and CUDA"),
        ("generator", "the task has a random generator"),
        ("shapes", "its batch changes in shape"),
        ("hidden counter", "its graph gives other results"),
    ],
)
def test_a_step_that_no_graph_can_repeat_stays_eager_and_unharmed(run, fault, reason):
    opts = ["MODEL.ARGS.fault", fault, "SOLVER.MAX_ITER", 10]
    folder = run("run", *opts, action=fault)
    assert f"The step stays eager: {reason}" in log_of(folder) and replayed_steps(folder) == []
    if fault != "hidden counter":  # Nothing can restore a global, at a resume either.
        assert run_difference(folder, run("eager", *opts, action=fault, CASE_EAGER="1")) is None


@on_both
@pytest.mark.parametrize(
    ("opts", "reason"),
    [
        (["SOLVER.OPTIMIZER", "lars"], "an optimizer is neither"),
        (["SOLVER.SKIP_NONFINITE_STEPS", 1], "may skip an update"),
        (["SOLVER.AMP", "{ENABLED: true, DTYPE: float16}"], "may skip an update"),
        (["HOOKS", "toy_memory"], "a hook has after_backward"),
    ],
)
def test_a_setting_that_rules_out_a_graph_is_named(run, opts, reason):
    log = log_of(run("run", *opts, "SOLVER.MAX_ITER", 5))
    assert reason in log and CAPTURED not in log


@on_both
@pytest.mark.parametrize("recipe", ["quickstart", "language/pretrain"])
def test_a_recipe_is_captured(run, recipe, tmp_path):
    opts = ["SOLVER.MAX_ITER", 7, "SOLVER.IMS_PER_BATCH", 8, "DATASETS.TEST", "[]"]
    opts += ["SOLVER.WARMUP", 2, "DATALOADER.NUM_WORKERS", 0]
    if recipe == "language/pretrain":
        (tmp_path / "text.txt").write_text("the quick brown fox " * 500)
        opts += ["DATASETS.TRAIN", tmp_path / "text.txt", "TEXT.SAMPLE.MAX_TOKENS", 1]
        opts += ["SOLVER.ACCUMULATION_STEPS", 2, "MODEL.ARGS.width", 16]
    assert CAPTURED in log_of(run("run", *opts, recipe=recipe))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")
@pytest.mark.parametrize("target", ["gpu"])
@pytest.mark.parametrize("opts", [["MODEL.COMPILE", True], ["DETERMINISTIC", False]], ids=str)
def test_compiled_and_free_kernels_are_captured(run, opts):
    assert CAPTURED in log_of(run("run", *opts, recipe="quickstart"))


def test_without_graphs_the_run_is_the_default_one(train):
    asked = train("asked", "MODEL.CAPTURE", True)
    assert "The step stays eager: the device has no graphs" in log_of(asked)
    assert run_difference(asked, train("default")) is None
