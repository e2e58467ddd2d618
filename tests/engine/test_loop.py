"""The loop and the other parts, without the trainer."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from toolkit.checkpoint import read_checkpoint
from toolkit.config import get_cfg
from toolkit.data import BatchPlan, MapLoader
from toolkit.engine import HookBase, TrainingLoop, load_task
from toolkit.runs import read_json
from toolkit.tasks import Task

PLAIN_SCRIPT = Path(__file__).parents[2] / "tools" / "plain_train_net.py"


class Line(Task):
    def __init__(self, cfg):
        super().__init__(cfg, {})
        self.model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(self.model.weight)

    def loss(self, batch):
        return (self.model(batch) - 3 * batch).square().mean() / 2


class Recorder(HookBase):
    def __init__(self):
        self.seen = []

    def after_step(self):
        self.seen.append((self.trainer.epoch, self.trainer.iter, self.trainer.model.weight.item()))

    def after_train(self):
        self.seen.append("done")


def test_a_loop_needs_only_a_task_a_loader_and_hooks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cfg = get_cfg()
    cfg.merge_from_list(["SOLVER.SCHEDULER", "constant", "SOLVER.OPTIMIZER.ARGS.momentum", 0])
    cfg.merge_from_list(["SOLVER.BASE_LR", 0.5, "SOLVER.MAX_ITER", 3])
    hook = Recorder()
    TrainingLoop(Line(cfg), MapLoader(torch.ones(4, 1), BatchPlan(2)), [hook]).train()
    # Each step halves the distance to 3.
    assert hook.seen == [(0, 0, 1.5), (0, 1, 2.25), (1, 2, 2.625), "done"]
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_the_plain_script_gives_the_trainers_weights(job, toy_file, tmp_path, processes):
    opts = ["SEED", "3", "HOOKS", "[]", "EMA.ENABLED", "false", "SOLVER.ACCUMULATION_STEPS", "2"]
    opts += ["SOLVER.CLIP_GRAD_NORM", "0.5"]
    trained = job("trainer", *opts, procs=processes)
    command = [
        sys.executable,
        PLAIN_SCRIPT,
        "--config-file",
        toy_file,
        "--num-procs",
        str(processes),
    ]
    command += [*opts, "OUTPUT_DIR", tmp_path / "plain"]
    subprocess.run(command, check=True)
    trained.wait()
    expected = read_checkpoint(tmp_path / "trainer/model_final.pth")["model"]
    plain = load_task(tmp_path / "plain/model_final.pth", [str(toy_file.with_suffix(".py"))])
    torch.testing.assert_close(plain.model.cpu().state_dict(), expected, rtol=0, atol=0)
    results = read_json(tmp_path / "plain/eval/results.json")
    assert results and results == read_json(tmp_path / "trainer/results.json")
    if processes == 2:
        assert subprocess.run(command).returncode == 2  # a finished run is not overwritten
