"""HSIVI on the real trainer."""

import csv
import subprocess
import sys

import pytest
import torch
from pytest import approx
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from toolkit import cli
from toolkit.engine import DefaultTrainer, HookBase, load_task
from toolkit.testing import check_config
from toolkit.utils import UserError
from toolkit_hsivi import TEACHER_REGISTRY, Teacher
from toolkit_hsivi.teachers import alpha_bars


class GaussianTeacher(Teacher):
    """The exact teacher of N(0, 0.5²), with a gain at each time for its students to learn."""

    def __init__(self):
        super().__init__(alpha_bars(), (2, 1, 1))
        self.gain = torch.nn.Parameter(torch.ones(1000, 1, 1, 1))

    def forward(self, x, t, labels=None):
        a, s = self.levels(t, x)
        return (x * s / (0.25 * a**2 + s**2)) * (1 + a * (self.gain[t] - 1))


TEACHER_REGISTRY.register(GaussianTeacher, name="test_gaussian")


def draw(task, count=2000):
    return task.draw_samples(range(count), 0, count)


def test_training_restores_the_variance_that_ddim_loses(train):
    options = ["HSIVI.TEACHER", "test_gaussian", "SOLVER.MAX_ITER", 400, "DATASETS.TEST", "[]"]
    trainer = train(
        *options, "SOLVER.BASE_LR", 0.01, "HSIVI.F_LR", 0.05, "SOLVER.IMS_PER_BATCH", 256
    )
    assert draw(load_task(trainer.final)).std().item() == approx(0.5, abs=0.025)  # DDIM: 0.373
    assert (trainer.task.teacher.gain == 1).all()


def test_each_phase_moves_its_own_network_at_its_own_rate(configure):
    class Watch(HookBase):
        def before_step(self):
            self.before = self.weights()

        def after_step(self):
            pairs = zip(self.before, self.weights(), strict=True)
            moves.append([(new - old).abs().max().item() for old, new in pairs])

        def weights(self):
            task = self.trainer.task
            return [
                parameters_to_vector(m.parameters()) for m in (task.model.network, task.auxiliary)
            ]

    class Trainer(DefaultTrainer):
        def build_hooks(self):
            return [Watch()]

    moves = []
    options = ["HSIVI.F_LEARNING_TIMES", 3, "SOLVER.MAX_ITER", 6, "SOLVER.SCHEDULER", "constant"]
    Trainer(
        configure(*options, "HSIVI.F_SCHEDULER", "{NAME: hsivi_stepped, ARGS: {warmup: 10}}")
    ).train()
    assert [phi > 0 for phi, _ in moves] == [False, False, True] * 2
    assert all(f > 0 for _, f in moves)
    assert (moves[2][0], moves[0][1]) == approx((3e-4, 5e-3 / 10), rel=1e-3)  # Adam's first steps


def test_the_average_follows_phis_steps_and_is_what_gets_scored(train, configure):
    trainer = train("SOLVER.MAX_ITER", 3, "SOLVER.BASE_LR", 0.01)
    raw = load_task(trainer.final, overrides=["MODEL.WEIGHTS_KIND", "raw"]).model.log_gamma
    averaged = load_task(trainer.final).model.log_gamma
    assert raw.abs().sum() > 0
    assert_close(averaged, raw * (1 - 2 / 11))
    same_run = ["OUTPUT_DIR", str(trainer.output_dir)]
    assert DefaultTrainer.test(configure(*same_run)) == trainer.results
    unaveraged = DefaultTrainer.test(configure(*same_run, "MODEL.WEIGHTS_KIND", "raw"))
    assert unaveraged["toy_points"] != trainer.results["toy_points"]
    assert unaveraged["toy_points_ddim5"] == trainer.results["toy_points_ddim5"]


def test_mixed_precision_trains_phi(train):
    assert train("SOLVER.AMP.ENABLED", True).model.network.head.weight.abs().sum() > 0


def test_a_warm_start_from_another_grid(train, configure):
    shared = ["HSIVI.GAMMA_PER_LAYER", False]
    ten = train(*shared, "HSIVI.NUM_STEPS", 10)
    five = DefaultTrainer(configure(*shared, "HSIVI.WARM_START", ten.final, "SOLVER.MAX_ITER", 1))
    assert_close(five.model.state_dict(), load_task(ten.final).model.state_dict())
    assert_close(five.task.auxiliary.state_dict(), ten.task.auxiliary.state_dict())
    assert five.model.times.tolist() == [0, 32, 128, 288, 512, 800]
    five.train()
    with pytest.raises(UserError, match="same GAMMA_PER_LAYER"):
        train("HSIVI.WARM_START", ten.final)


def test_the_sampling_command_writes_points(train, tmp_path):
    final = train().final
    cli.run(
        ["sample", final, "--output", str(tmp_path / "out"), "--count", "7", "--batch-size", "3"]
    )
    with open(tmp_path / "out/points.csv") as file:
        points = [[float(row["x"]), float(row["y"])] for row in csv.DictReader(file)]
    assert_close(torch.tensor(points), draw(load_task(final), 7).flatten(1), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["SAMPLING.STEPS", 20], "does not apply to HSIVI"),
        (["HSIVI.ETA", 0], "must be above 0"),
        (["HSIVI.NUM_STEPS", 1000], "NUM_STEPS is 1000"),
        (["DATASETS.TRAIN", "fashion_mnist_sample_test"], "reads no training data"),
        (["HSIVI.TEACHER", "{NAME: karras, ARGS: {checkpoint: no.pth}}"], "Train the teacher"),
    ],
)
def test_mistakes_are_refused(train, options, message):
    with pytest.raises(UserError, match=message):
        train(*options)


@pytest.mark.slow
def test_eight_gaussians_in_five_calls(train):
    results = train("SOLVER.MAX_ITER", 2000, recipe="hsivi/gaussians").results
    assert results["toy_points"]["jensen_shannon"] < 0.03
    assert results["toy_points_ddim5"]["jensen_shannon"] == approx(0.1, abs=0.005)


@pytest.mark.slow
def test_the_smoke_recipe_passes_toolkit_check():
    check_config("hsivi/smoke")


@pytest.mark.slow
def test_two_processes_train_resume_and_evaluate(tmp_path):
    def run(folder, *words):
        command = [sys.executable, "-m", "toolkit", "train", "--config-file", "hsivi/smoke"]
        options = ["--num-procs", "2", "OUTPUT_DIR", str(folder), "TENSORBOARD.ENABLED", "false"]
        subprocess.run([*command, *options, *words], check=True)

    whole, branch = tmp_path / "whole", tmp_path / "branch"
    run(whole)
    run(branch, "--resume-from", str(whole / "model_0000019.pth"))
    finals = [load_task(folder / "model_final.pth").state_dict() for folder in (whole, branch)]
    assert_close(*finals, rtol=0, atol=0)
    run(branch, "--eval-only")
    assert (branch / "eval/results.json").read_text() == (whole / "results.json").read_text()
