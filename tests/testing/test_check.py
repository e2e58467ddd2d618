"""`toolkit check` passes honest components, and names what is wrong with the others."""

from pathlib import Path

import pytest

from toolkit.cli import main
from toolkit.testing import check_config
from toolkit.testing.check import run_checks

FAULTY = """
import random
import toy
from toolkit.evaluation import Evaluator

@toy.HOOK_REGISTRY.register()
class Forgetful(toy.HookBase):
    epochs = 0
    def after_epoch(self):
        self.epochs += 1  # it has no effect within a short run

@toy.MODEL_REGISTRY.register()
class Drifting(toy.Net):
    calls = [0]
    def forward(self, inputs):
        self.calls[0] += self.training  # shared by the class, so not among its attributes
        return super().forward(inputs) * (1 + self.calls[0] / 100)

@toy.MODEL_REGISTRY.register()
class Unseeded(toy.Net):
    def forward(self, inputs):
        return super().forward(inputs) * random.Random().random()

@toy.EVALUATOR_REGISTRY.register()
class MeanOfMeans(Evaluator):
    def reset(self):
        self.means = []
    def process(self, inputs, outputs):
        self.means.append(outputs.mean().item())
    def evaluate(self):
        means = sum(toy.comm.all_gather(self.means), [])
        return {"method": "by batch", "undefined": float("nan"), "mean": sum(means) / len(means)}
"""


def test_honest_components_pass(toy_file):
    check_config(toy_file)


@pytest.mark.parametrize(
    ("opts", "message"),
    [
        (["HOOKS", "Forgetful"], "Forgetful (hook 0).epochs differs: 3 against 2"),
        (["MODEL", "Drifting"], "After a resume, model.body.0.weight differs"),
        (["MODEL", "Unseeded"], "Is a generator unseeded?"),
        (["TEST.EVALUATORS", "MeanOfMeans"], "toy_points_test/mean is"),
    ],
    ids=lambda value: value[1] if isinstance(value, list) else "",
)
def test_faulty_components_exit_1(toy_file, tmp_path, capsys, opts, message):
    (tmp_path / "faulty.py").write_text(FAULTY)
    argv = ["check", "--config-file", str(toy_file), "PLUGINS", str(tmp_path / "faulty.py"), *opts]
    assert main(argv) == 1
    assert message in capsys.readouterr().out


def test_a_bad_config_exits_2(toy_file):
    assert main(["check", "--config-file", str(toy_file), "MODEL.ARGS.widht", "3"]) == 2


GALLERY = ["PLUGINS", Path(__file__).with_name("gallery.py"), "SOLVER.IMS_PER_BATCH", 11]
TWINS = [
    ("HOOKS", "LocalGradient", "SharedGradient", "out.bias differs between the processes"),
    (
        "TASK",
        "DetachedGather",
        "GatherWithGrad",
        "On two processes: .* differs by .*all_gather_with_grad",
    ),
    ("TASK", "SplitContrast", "GatherWithGrad", "In two chunks: .* differs by .* splittable=False"),
    ("LOSS", "Miscounted", "Counted", "give it a `count`"),
    (
        "MODEL",
        "SkippedLayer",
        "UsedLayer",
        "forgotten.weight, model.forgotten.bias never got a gradient",
    ),
    ("TEST.FLIP", "true", "false", "Nothing read TEST.FLIP"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("key", "broken", "mended", "message"), TWINS, ids=[t[1] for t in TWINS])
def test_a_broken_plugin_fails_and_its_mended_twin_passes(toy_file, key, broken, mended, message):
    with pytest.raises(AssertionError, match=message):
        check_config(toy_file, [*GALLERY, key, broken])
    findings = run_checks(str(toy_file), [*GALLERY, key, mended])
    assert not any(finding.problem or finding.advice for finding in findings)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "compared"), [("NoisyLayers", True), ("AddedNoise", False)])
def test_noise_is_not_accused(toy_file, model, compared):
    findings = list(run_checks(str(toy_file), [*GALLERY, "MODEL", model]))
    assert not any(finding.problem for finding in findings)
    assert any(finding.advice for finding in findings) != compared
