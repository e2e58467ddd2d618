"""A stopped run continues to the same bits, and a changed one says so."""

import json
import shutil

import pytest
import torch
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

from toolkit.checkpoint import read_checkpoint
from toolkit.config import load_config
from toolkit.engine import DefaultTrainer, HookBase
from toolkit.runs import read_rows, read_status
from toolkit.testing import run_difference
from toolkit.utils import UserError, comm

VAL = ["DATASETS.VAL", "{NAME: toy_points_test, ARGS: {seed: 2}}"]


def crash(toy_cfg, monkeypatch, name, step, *opts):
    """End a run without a save, as a kill would."""
    monkeypatch.setenv("TOY_FAULT", f"raise@{step}")
    with pytest.raises(ZeroDivisionError):
        DefaultTrainer(toy_cfg(name, *opts), resume=True).train()


def test_a_stop_at_every_step_changes_nothing(train):
    for step in range(11):
        folder = train("broken", fault=f"SIGTERM@{step}")
        assert (folder / "last_checkpoint").read_text() == f"model_{step:07d}.pth"
        assert read_status(folder)["state"] == "stopped"
    assert run_difference(train("whole"), train("broken")) is None


def test_the_comparison_can_fail(train):
    assert "differs" in run_difference(train("one"), train("other", "SEED", 1))


@pytest.mark.parametrize(
    "opts",
    [
        ["SOLVER.ACCUMULATION_STEPS", 5, "SOLVER.CLIP_GRAD_NORM", 0.1],
        ["DATALOADER.NUM_WORKERS", 2],
        ["DATALOADER.SAMPLER", "class_balanced", "SOLVER.OPTIMIZER", "lars"],
        ["SOLVER.AMP.ENABLED", True, "SOLVER.AMP.DTYPE", "float16"],
        ["SOLVER.SCHEDULER", "{NAME: plateau, ARGS: {patience: 0}}", "TEST.EVAL_PERIOD", 1, *VAL],
        [*VAL, "TEST.EVAL_FIRST", True],
        ["DATASETS.TRAIN", "toy_stream", "SOLVER.MAX_ITER", 12, "DATALOADER.NUM_WORKERS", 2],
        ["SOLVER.FREEZE", "body", "CHECKPOINT.SKIP_FROZEN", True],
        ["MODEL.CHECKPOINT_ACTIVATIONS", "body", "SOLVER.OPTIMIZER", "adabound"],
    ],
    ids=lambda opts: opts[0],
)
def test_resume_is_exact_with(train, opts):
    train("broken", *opts, fault="SIGUSR1@4")
    train("broken", *opts, fault="SIGINT@6")
    assert run_difference(train("whole", *opts), train("broken", *opts)) is None


@pytest.mark.parametrize("opts", [[], ["SOLVER.MAX_ITER", 3]], ids=["periodic", "last"])
def test_a_signal_in_an_evaluation_saves_and_repeats_it(train, opts):
    folder = train("broken", *opts, fault="SIGTERM@eval")
    assert not any("toy_points_test/accuracy" in row for row in read_rows(folder))
    assert read_status(folder)["steps_saved"] == (3 if opts else 4)
    assert run_difference(train("whole", *opts), train("broken", *opts)) is None


def test_resume_seeks_and_rereads_nothing(train, tmp_path, monkeypatch):
    monkeypatch.setenv("TOY_READS", str(tmp_path / "whole.txt"))
    train("whole")
    monkeypatch.setenv("TOY_READS", str(tmp_path / "broken.txt"))
    train("broken", fault="SIGTERM@5")
    train("broken")
    reads = (tmp_path / "broken.txt").read_text().split()
    assert reads == (tmp_path / "whole.txt").read_text().split()
    reads = reads[2:]  # A new run reads one item twice, and finds that the items are random.
    assert len(reads) == 12 * 12 and len(set(reads[:48])) == 48


def test_worker_count_and_periods_do_not_change_training(train):
    opts = ["HOOKS", "[]"]
    train("changed", *opts, "DATALOADER.NUM_WORKERS", 2, fault="SIGTERM@eval")
    changed = train("changed", *opts, "LOG_PERIOD", 1, "TEST.EVAL_PERIOD", 1)
    ours, theirs = (
        read_checkpoint(f / "model_final.pth") for f in (changed, train("whole", *opts))
    )
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)


def test_a_crash_goes_back_to_the_checkpoint_in_metrics_and_tensorboard(
    train, toy_cfg, monkeypatch
):
    opts = ["TENSORBOARD.ENABLED", True, "LOG_PERIOD", 1, "SOLVER.CHECKPOINT_PERIOD", 3]
    for step in (2, 5, 8, 11):  # before any checkpoint, and past the end of an epoch
        crash(toy_cfg, monkeypatch, "broken", step, *opts)
    folder = train("broken", *opts)
    assert run_difference(train("whole", *opts), folder) is None
    losses = [row["loss"] for row in read_rows(folder)]
    for where, steps in ((folder / "running", list(range(12))), (folder, [1, 2, 3])):
        plain = event_accumulator.EventAccumulator(str(where)).Reload().Scalars("train/loss")
        served = (
            plugin_event_accumulator.EventAccumulator(str(where)).Reload().Tensors("train/loss")
        )
        assert [event.step for event in plain] == [event.step for event in served] == steps
        size = 12 // len(steps)
        means = [sum(losses[i : i + size]) / size for i in range(0, 12, size)]
        assert [event.value for event in plain] == pytest.approx(means)


def test_a_torn_metrics_row_is_dropped(train):
    folder = train("broken", fault="SIGTERM@6")
    with (folder / "metrics.json").open("a") as file:
        file.write('{"iteration": 8, "lo')
    assert run_difference(train("whole"), train("broken")) is None
    assert all(json.loads(line) for line in (folder / "metrics.json").read_text().splitlines())


@pytest.mark.parametrize("damage", ["cut", "flip", "missing", "empty"])
def test_a_bad_newest_checkpoint_falls_back(train, damage, capsys):
    newest = train("broken", fault="SIGTERM@9") / "model_0000009.pth"
    data = bytearray(newest.read_bytes())
    data[len(data) // 2] ^= 4
    newest.write_bytes({"cut": data[:-300], "flip": data}.get(damage, b""))
    if damage == "missing":
        newest.unlink()
    assert run_difference(train("whole"), train("broken")) is None
    assert "Falling back to model_0000007.pth" in capsys.readouterr().out


def test_with_every_checkpoint_bad_it_stops(train):
    folder = train(fault="SIGTERM@9")
    rows = (folder / "metrics.json").read_bytes()
    for path in folder.glob("model_0*.pth"):
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match="No checkpoint"):
        train()
    assert (folder / "metrics.json").read_bytes() == rows


def test_forbidden_changes_are_refused_by_key_and_touch_nothing(train):
    folder = train(fault="SIGTERM@5")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(UserError, match=r"SOLVER.IMS_PER_BATCH: 12 -> 10\n  MODEL.ARGS.width"):
        train("run", "MODEL.ARGS.width", 8, "SOLVER.IMS_PER_BATCH", 10)
    with pytest.raises(UserError, match="--resume"):
        train(resume=False)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_allowed_changes_are_applied_and_logged(train):
    opts = ["SOLVER.SCHEDULER", "constant"]
    train("run", *opts, fault="SIGTERM@5")
    opts += ["SOLVER.BASE_LR", 0.5, "SOLVER.WEIGHT_DECAY", 0.25, "SOLVER.ACCUMULATION_STEPS", 2]
    folder = train("run", *opts)
    assert [row["lr"] for row in read_rows(folder)] == [0.02] * 3 + [0.5] * 3
    state = read_checkpoint(folder / "model_final.pth")["trainer"]["optimizers"]["model"]
    assert state["param_groups"][0]["weight_decay"] == 0.25
    log = (folder / "log.txt").read_text()
    assert "SOLVER.BASE_LR 0.02 -> 0.5" in log and "accumulation steps changed from 1 to 2" in log


def test_a_finished_run_is_left_alone_or_extended(train):
    opts = ["SOLVER.SCHEDULER", "constant"]
    folder = train("extended", *opts, "SOLVER.MAX_EPOCHS", 2)
    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    train("extended", *opts, "SOLVER.MAX_EPOCHS", 2)
    assert {path: path.stat().st_mtime_ns for path in folder.iterdir()} == before
    assert run_difference(train("whole", *opts), train("extended", *opts)) is None
    assert len((folder / "results_history.jsonl").read_text().splitlines()) == 2


def test_a_run_shortened_to_before_its_checkpoint_is_concluded(train):
    train(fault="SIGTERM@6")
    folder = train("run", "SOLVER.MAX_ITER", 5)
    assert read_checkpoint(folder / "model_final.pth")["iteration"] == 6
    assert json.loads((folder / "results.json").read_text())["toy_points_test"]["num_samples"] == 23


def test_a_drawn_seed_is_reused(train):
    folder = train("broken", "SEED", -1, fault="SIGTERM@5")
    seed = read_checkpoint(folder / "model_0000005.pth")["config"]["SEED"]
    assert seed >= 0
    assert run_difference(train("whole", "SEED", seed), train("broken", "SEED", -1)) is None


def test_a_moved_folder_resumes(train, tmp_path):
    shutil.move(train("before", fault="SIGTERM@5"), tmp_path / "after")
    DefaultTrainer(load_config(tmp_path / "after" / "config.yaml"), resume=True).train()
    assert run_difference(train("whole"), tmp_path / "after") is None
    assert not (tmp_path / "before").exists()


def test_the_best_checkpoint_serves_if_it_is_the_only_one(train, toy_cfg, monkeypatch, capsys):
    opts = ["SOLVER.CHECKPOINT_PERIOD", 0, *VAL]
    crash(toy_cfg, monkeypatch, "broken", 5, *opts)
    assert run_difference(train("whole", *opts), train("broken", *opts)) is None
    assert "model_best.pth, after 4 steps" in capsys.readouterr().out


def test_a_branch_continues_its_parent_and_leaves_it_alone(train):
    parent = train("parent")
    before = {path: path.read_bytes() for path in parent.iterdir()}
    branch = train("branch", resume=False, resume_from=str(parent / "model_0000003.pth"))
    assert run_difference(parent, branch) is None
    assert {path: path.read_bytes() for path in parent.iterdir()} == before


def test_early_stopping_and_keep_last_survive(train):
    opts = [
        *VAL,
        "TEST.BEST_MODE",
        "max",
        "TEST.PATIENCE",
        5,
        "TEST.EVAL_PERIOD",
        1,
        "SOLVER.CHECKPOINT_PERIOD",
        1,
    ]
    opts += ["TEST.BEST_METRIC", "num_samples", "CHECKPOINT.KEEP_LAST", 2]  # it never improves
    train("run", *opts, fault="SIGTERM@3")
    folder = train("run", *opts)
    names = ["model_0000004.pth", "model_0000005.pth", "model_best.pth", "model_final.pth"]
    assert sorted(path.name for path in folder.glob("*.pth")) == names
    assert read_checkpoint(folder / "model_best.pth")["iteration"] == 0
    assert read_rows(train("run", *opts))[-1]["iteration"] == 5


def test_changed_plugin_code_is_reported(train, tmp_path):
    plugin = tmp_path / "changing_plugin.py"
    plugin.write_text("# one\n")
    train("run", "PLUGINS", plugin, fault="SIGTERM@5")
    plugin.write_text("# two\n")
    log = (train("run", "PLUGINS", plugin) / "log.txt").read_text()
    assert "code of the plugin changing_plugin.py changed" in log


def test_frozen_weights_are_left_out_and_verified(train, tmp_path):
    base = tmp_path / "base.pth"
    shutil.copy(train("base") / "model_final.pth", base)
    opts = ["MODEL.WEIGHTS", base, "SOLVER.FREEZE", "body", "CHECKPOINT.SKIP_FROZEN", True, *VAL]
    folder = train("run", *opts, fault="SIGTERM@5")
    assert "body.0.weight" not in read_checkpoint(folder / "model_0000005.pth")["model"]
    assert "body.0.weight" in read_checkpoint(folder / "model_best.pth")["model"]
    shutil.copy(train("other", "SEED", 1) / "model_final.pth", base)
    with pytest.raises(UserError, match="WEIGHTS: replaced"):
        train("run", *opts)
    with pytest.raises(UserError, match="no longer the same"):
        train("run", *opts, "MODEL.WEIGHTS", "")


def test_resume_never_goes_back_to_before_the_best(train, toy_cfg, monkeypatch, capsys):
    opts = ["SOLVER.CHECKPOINT_PERIOD", 5, "TEST.BEST_METRIC", "loss", *VAL]
    crash(toy_cfg, monkeypatch, "broken", 9, *opts)
    assert run_difference(train("whole", *opts), train("broken", *opts)) is None
    assert "model_best.pth, after 8 steps" in capsys.readouterr().out


def test_a_hooks_long_loop_is_not_broken_off(train):
    class Validation(HookBase):  # named like one of ours
        def after_step(self):
            self.trainer.log("drawn", sum(torch.rand(()) for _ in comm.interruptible(range(3))))

        def state_dict(self):
            return {"mine": 1}

    class Trainer(DefaultTrainer):
        def build_hooks(self):
            return [*super().build_hooks(), Validation()]

    opts = VAL
    train("broken", *opts, trainer=Trainer, fault="SIGTERM@5")
    assert (
        run_difference(*(train(name, *opts, trainer=Trainer) for name in ("whole", "broken")))
        is None
    )


def test_a_stop_in_the_final_test_keeps_the_last_partial_epoch(train, monkeypatch):
    opts = ["TENSORBOARD.ENABLED", True, "SOLVER.MAX_ITER", 6, *VAL]

    class Trainer(DefaultTrainer):
        def build_hooks(self):
            hook = HookBase()
            hook.after_train = lambda: 1 / 0
            return [*super().build_hooks(), hook]

    with pytest.raises(ZeroDivisionError):
        train("run", *opts, trainer=Trainer)
    board = event_accumulator.EventAccumulator(str(train("run", *opts))).Reload()
    assert [event.step for event in board.Scalars("train/loss")] == [1, 2]
