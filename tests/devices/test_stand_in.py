"""The stand-in device, and what `toolkit check` finds with it. It never enters this process."""

import functools
import json
import subprocess
import sys

import pytest

from toolkit.config import load_config
from toolkit.testing import probe

PLUGIN = """
import torch, torchvision, toy
from torch import nn

class Base(toy.Net):
    def __init__(self):
        super().__init__(3)
        self.attribute = torch.zeros(3)
        self.register_buffer("buffer", torch.zeros(3))
        self.lstm, self.attention = nn.LSTM(3, 3), nn.MultiheadAttention(3, 1)

@toy.MODEL_REGISTRY.register()
class Case(Base):
    def forward(self, inputs):
        x = super().forward(inputs)
        return EXPRESSION
"""
LINE = "case.py:16"


@pytest.fixture
def case(tmp_path):
    def overrides(expression):
        (tmp_path / "case.py").write_text(PLUGIN.replace("EXPRESSION", expression))
        return ["PLUGINS", tmp_path / "case.py", "MODEL", "Case"]

    return overrides


@pytest.fixture
def facts(case, toy_file, tmp_path):
    def run(expression):
        opts = [*case(expression), "OUTPUT_DIR", tmp_path / "run", "MODEL.DEVICE", "standin"]
        opts += ["SOLVER.MAX_ITER", 4, "LOG_PERIOD", 0]
        return probe.run(probe.train_on_stand_in, functools.partial(load_config, toy_file, opts))

    return run


@pytest.mark.parametrize(
    "expression",
    [
        "x + self.attribute",
        "x + torch.randn(3)",
        "torch.cat([x[:, :2], torch.ones(len(x), 1)], 1)",
        "x * float(x.detach().numpy().max())",
        "x + torch.randn(3, device=x.device, generator=torch.Generator())",
        "x * self.attribute[x.argmax(1)][:, None].to(x.device)",
        "x if self.training else x + self.attribute",
    ],
)
def test_a_tensor_in_the_wrong_place_is_a_fault_with_its_line(facts, expression):
    assert LINE in facts(expression)["fault"]


@pytest.mark.parametrize(
    "expression",
    [
        "x / x.max().item()",
        "x if x.sum() > 0 else -x",
        "x + x[x > 0].sum()",
        "x + torch.tensor([1.0, 2, 3], device=x.device)",
        "x[:, [2, 0, 1]]",
    ],
)
def test_a_wait_is_reported_with_its_line(facts, expression):
    assert LINE in facts(expression)["waits"][0]


@pytest.mark.parametrize(
    "expression",
    [
        "x + self.buffer",
        "x * torch.tensor(2.0)",
        "x + self.attribute.to(x.device, non_blocking=True)",
        "self.attention(x, x, x)[0]",
        "self.lstm(x)[0]",
        "x + 0 * torchvision.ops.roi_align(x[None, None], x.new_zeros(1, 5), 1).sum()",
    ],
)
def test_sound_code_is_not_accused(facts, expression):
    assert facts(expression) == {"waits": []}


@pytest.mark.parametrize(
    ("expression", "status", "shown"),
    [
        ("x + self.attribute", 1, f"{LINE}: add mixes devices"),
        ("x + 0 * x.max().item()", 0, f"{LINE} waits for the device"),
        ("x + 0 * torch.eye(3).to_sparse().to(x.device).sum()", 0, "stand-in cannot run it"),
    ],
    ids=["fault", "wait", "unsupported"],
)
def test_only_a_fault_fails_the_check(command, case, toy_file, expression, status, shown):
    assert (
        shown
        in command(
            "check",
            "--config-file",
            toy_file,
            *case(expression),
            "SOLVER.FREEZE",
            "[lstm, attention]",
        )
        .wait(status)
        .output
    )


def test_a_row_of_metrics_is_one_transfer(toy_file, tmp_path):
    script = f"""
import json, torch
from toolkit.config import load_config
from toolkit.engine import DefaultTrainer, HookBase
from toolkit.testing.stand_in import ledger

class Count(HookBase):
    def before_step(self):
        self.trainer.log("large", torch.full((), 2**40 + 1, device="standin"))
        if self.trainer.iter == 3:  # the row after step 2 is the only one since step 1
            print("WAITS", json.dumps([[why, n] for (_, why), n in ledger.waits.items()]))
        if self.trainer.iter == 1:
            ledger.waits.clear()

class Trainer(DefaultTrainer):
    def build_hooks(self):
        return [Count()]

opts = ["OUTPUT_DIR", {str(tmp_path)!r}, "MODEL.DEVICE", "auto"]
Trainer(load_config({str(toy_file)!r}, opts)).train()
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    waits = json.loads(output.partition("WAITS")[2].splitlines()[0])
    assert waits == [["synchronize", 1], ["a copy to the CPU", 1]]  # the first is the timer's
    assert json.loads((tmp_path / "metrics.json").read_text().splitlines()[0])["large"] == 2**40 + 1


def test_its_values_and_gradients_are_the_cpus():
    script = """
import copy, torch, toolkit.testing.stand_in
from torch import nn

torch.manual_seed(0)
convnet = nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.AdaptiveMaxPool1d(2))
for layer in nn.LSTM(5, 3), nn.GRU(5, 3), convnet, nn.TransformerEncoderLayer(5, 1, 8, dropout=0):
    inputs, found = torch.randn(2, 4, 5), []
    for device in "cpu", "standin":
        placed = copy.deepcopy(layer).to(device)
        outputs = placed(inputs.to(device))[0]
        outputs.exp().sum().backward()
        found.append([each.cpu() for each in (outputs, *(p.grad for p in placed.parameters()))])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)

# As on CUDA, a move keeps the parameters, so that an optimizer which holds them still trains them.
weight = convnet[0].weight
convnet(inputs).sum().backward()
values, gradient = weight.detach().clone(), weight.grad.clone()
for device in "standin", "cpu":
    assert convnet.to(device)[0].weight is weight
    assert weight.device.type == weight.grad.device.type == device
    convnet(inputs.to(device)).sum().backward()
torch.testing.assert_close((weight.data, weight.grad), (values, 3 * gradient), atol=1e-4, rtol=1e-4)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
