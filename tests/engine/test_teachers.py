"""Distillation, with the plugin that the manual shows."""

import logging
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from toolkit.checkpoint import read_checkpoint
from toolkit.cli import main
from toolkit.config import load_config
from toolkit.engine import DefaultTrainer, HookBase, Preempted, load_task, load_teacher
from toolkit.testing import run_difference
from toolkit.utils import UserError

MANUAL = Path(__file__).parents[2] / "docs" / "extending.md"
COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
BASE = """
MODEL: {NAME: convnet, ARGS: {widths: [4, 8]}, DEVICE: cpu, CPU_KERNELS: false}
DATALOADER: {NUM_WORKERS: 0}
SOLVER: {IMS_PER_BATCH: 8, MAX_ITER: 12, BASE_LR: 0.05, CHECKPOINT_PERIOD: 0}
TEST: {EVAL_PERIOD: 0}
TENSORBOARD: {ENABLED: false}
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A teacher of three classes, and the data of a student that has the last two."""
    home, rng = tmp_path_factory.mktemp("distil"), np.random.default_rng(0)
    for part in "all", "train", "test":
        for name in list(COLOURS)[part != "all" :]:
            (home / part / name).mkdir(parents=True)
            for index in range(8):
                pixels = rng.normal(COLOURS[name], 30, (16, 16, 3)).clip(0, 255).astype(np.uint8)
                Image.fromarray(pixels).save(home / part / name / f"{index}.png")
    (home / "base.yaml").write_text(BASE)
    (home / "distil.py").write_text(re.search(r"(?s)# distil\.py\n(.*?)```", MANUAL.read_text())[1])
    opts = ["DATASETS.TRAIN", home / "all", "OUTPUT_DIR", home / "teacher", "INPUT.SIZE", 24]
    DefaultTrainer(load_config(home / "base.yaml", [*opts, "INPUT.MEAN", "[0.1]"])).train()
    return home


def student_cfg(home, folder, teacher, *opts):
    task = ["PLUGINS", home / "distil.py", "TASK", "distillation", "TASK.ARGS.teacher", teacher]
    data = ["DATASETS.TRAIN", home / "train", "DATASETS.TEST", home / "test"]
    return load_config(home / "base.yaml", [*task, *data, "OUTPUT_DIR", folder, *opts])


def test_the_teacher_gets_its_own_preprocessing_and_answers_in_the_students_order(home, tmp_path):
    student = DefaultTrainer(student_cfg(home, tmp_path, home / "teacher")).task
    own, files = load_task(home / "teacher"), sorted((home / "test").glob("*/0.png"))
    assert (student.spec.image_size, own.spec.image_size) == ((16, 16), (24, 24))
    expected = own.model(torch.stack(list(map(own.preprocess, files))))[:, 1:]
    found = student.teacher(torch.stack(list(map(student.preprocess, files))))
    # The teacher's own images are rounded to 8 bits after they are resized.
    torch.testing.assert_close(found, expected, rtol=0, atol=0.02 * expected.abs().max().item())
    student.info["classes"] = ["green", "purple"]
    with pytest.raises(UserError, match="does not know the class 'purple'"):
        load_teacher(home / "teacher", student)


def test_the_loss_is_that_of_the_paper(home, tmp_path):
    task = DefaultTrainer(student_cfg(home, tmp_path, home / "teacher")).task.train()
    images, labels = torch.randn(4, 3, 16, 16), torch.tensor([0, 1, 1, 0])
    logits, taught = task.model(images), (task.teacher(images) / 4).softmax(1)
    divergence = (taught * (taught.log() - (logits / 4).log_softmax(1))).sum(1).mean()
    expected = F.cross_entropy(logits, labels) + 16 * divergence
    torch.testing.assert_close(sum(task.loss((images, labels)).values()), expected)
    assert not any(module.training for module in task.teacher.modules())


class Stop(HookBase):
    def after_step(self):
        if self.trainer.iter == 4:
            signal.raise_signal(signal.SIGTERM)


def test_a_student_resumes_with_its_teacher_and_is_used_without(home, tmp_path, caplog):
    teacher = shutil.copytree(home / "teacher", tmp_path / "teacher")
    cfg, run = student_cfg(home, tmp_path / "run", teacher), tmp_path / "run"
    stopped = DefaultTrainer(cfg)
    stopped.hooks.append(Stop())
    with pytest.raises(Preempted):
        stopped.train()

    weights = torch.load(teacher / "model_final.pth", weights_only=True)
    weights["model"]["head.bias"] += 1
    torch.save(weights, teacher / "model_final.pth")
    with pytest.raises(UserError, match=r"ARGS.teacher: replaced"):
        DefaultTrainer(cfg, resume=True)
    shutil.copy(home / "teacher" / "model_final.pth", teacher)
    results = DefaultTrainer(cfg, resume=True).train()
    DefaultTrainer(student_cfg(home, tmp_path / "whole", teacher)).train()
    assert run_difference(tmp_path / "whole", run) is None
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]

    state = read_checkpoint(run)
    stored = [*state["task"], *state["training_only"]["weights"]]
    assert not [name for name in stored if name.endswith((".weight", ".bias"))]
    shutil.rmtree(teacher)
    plugin = ["--plugin", str(home / "distil.py")]
    assert main(["predict", str(run), str(home / "test"), *plugin]) == 0
    assert main(["export", str(run), "--format", "safetensors", *plugin]) == 0
    assert DefaultTrainer.test(cfg) == results


@pytest.mark.slow
def test_a_student_trains_under_fsdp(home, tmp_path, job):
    (tmp_path / "student.yaml").write_text(student_cfg(home, tmp_path, home / "teacher").dump())
    job("run", "DISTRIBUTED.FSDP", True, procs=2, config=tmp_path / "student.yaml").wait()
    task = load_task(tmp_path / "run", [str(home / "distil.py")])
    assert task.step == 11 and not hasattr(task, "teacher")
