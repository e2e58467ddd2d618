"""oneDNN's matrix products and the kernels of evaluation, against torch's own in float64."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from toolkit.checkpoint import read_checkpoint
from toolkit.engine import HookBase, fit, predict
from toolkit.engine.step import proof
from toolkit.modeling.cpu_kernels import inference, library, operators, products
from toolkit.utils import torch_compat

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")

NAME = "oneDNN's products"
QUIET = {"TENSORBOARD.ENABLED": False, "SEED": 0, "DATALOADER.NUM_WORKERS": 0}


@pytest.fixture
def calls(monkeypatch, tmp_path):
    """The arguments of oneDNN's linear layer. It is used on any processor, and for small inputs."""
    seen, linear = [], torch_compat.onednn_linear
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(products, "suits_processor", lambda: True)
    monkeypatch.setattr(products, "_MIN_MULTIPLICATIONS", 1)
    monkeypatch.setattr(products, "_MIN_WEIGHTS", 1)
    monkeypatch.setattr(inference, "_verdicts", {})
    monkeypatch.setattr(torch_compat, "onednn_linear", lambda *a: (seen.append(a), linear(*a))[1])
    torch.manual_seed(0)
    return seen


def penalty(x, w, b):
    (slope,) = torch.autograd.grad((x @ w).tanh().sum(), x, create_graph=True)
    return slope * b.sum()


USES = {
    "linear": lambda x, w, b: nn.functional.linear(x, w.T.contiguous(), b).relu_(),
    "tokens": lambda x, w, b: nn.functional.linear(x.view(4, -1, 24), w.T, b),
    "conv1d of transformers": lambda x, w, b: torch.addmm(b, x, w),
    "factors": lambda x, w, b: torch.addmm(b, x, w, beta=2, alpha=3),
    "matrix as bias": lambda x, w, b: torch.addmm(b.expand(len(x), -1), x, w),
    "gaps": lambda x, w, b: torch.addmm(b[::2], x[::2, :16], w[:16, ::2]),
    "gaps, transposed": lambda x, w, b: x[:, :16] @ w[:, :16].T,
    "gram": lambda x, w, b: x.T @ x @ w + b,
    "torch.func": lambda x, w, b: torch.func.grad(lambda x: (x @ w + b).tanh().sum())(x),
    "vmap": lambda x, w, b: torch.vmap(lambda row: row @ w + b)(x),
    "summed": lambda x, w, b: (x @ w + b).sum(),
    "checkpointed": lambda x, w, b: checkpoint(lambda: (x @ w).tanh() + b, use_reentrant=False),
    "penalty": penalty,
}


@pytest.mark.parametrize("rows", [32, 600])
@pytest.mark.parametrize("use", USES)
def test_outputs_and_gradients_equal_those_of_float64(calls, use, rows):
    given = [torch.randn(rows, 24), torch.randn(24, 40) / 5, torch.randn(40)]

    def outcome(dtype, context):
        leaves = [each.to(dtype).clone().requires_grad_() for each in given]
        with context:
            y = USES[use](*leaves)
            y.backward(torch.arange(y.numel()).cos().view(y.shape).to(dtype))
        return [y, *(leaf.grad for leaf in leaves if leaf.grad is not None)]

    ours = outcome(torch.float32, torch_compat.intercepting(products.HANDLERS))
    for found, wanted in zip(ours, outcome(torch.float64, contextlib.nullcontext()), strict=True):
        assert (found - wanted).norm() <= 2e-5 * wanted.norm()
    assert calls
    assert all(weight.is_contiguous() or weight.T.is_contiguous() for _, weight, _ in calls)


def test_other_calls_stay_torchs(calls):
    x, w = torch.randn(32, 24), torch.randn(24, 40)
    with torch_compat.intercepting(products.HANDLERS):
        with torch.autocast("cpu"):
            assert (x @ w).dtype is torch.mm(x, w).dtype is torch.bfloat16
        torch.mm(x.to_sparse(), w)
        torch.mm(x.double(), w.double())
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            torch.mm(x, x)
    assert not calls


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 8))


DATA = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)), torch.arange(64) % 8


def trained(folder, overrides=None, **options):
    model, settings = mlp(), QUIET | (overrides or {})
    fit(model, DATA, epochs=2, batch_size=32, output_dir=folder, overrides=settings, **options)
    verdicts = read_checkpoint(f"{folder}/model_final.pth")["trainer"]["shortcuts"]
    return torch.cat([p.detach().flatten() for p in model.parameters()]), verdicts.get(NAME)


def test_a_run_proves_them_uses_them_and_resumes_exactly(calls):
    class Fail(HookBase):
        def before_step(self):
            if self.trainer.iter == 3:
                raise InterruptedError

    plain, verdict = trained("plain", {"MODEL.CPU_KERNELS": False})
    assert verdict is None and not calls
    ours, verdict = trained("ours")
    # In the proof and in four steps: two outputs, two weights' gradients and one input's.
    assert verdict == proof.CHECKED and len(calls) == 5 * 5
    torch.testing.assert_close(ours, plain)
    with pytest.raises(InterruptedError):
        trained("broken", {"SOLVER.CHECKPOINT_PERIOD": 1}, hooks=[Fail()])
    assert torch.equal(trained("broken", resume=True)[0], ours)


def test_wrong_products_are_used_neither_in_training_nor_in_prediction(calls, monkeypatch):
    plain, _ = trained("plain", {"MODEL.CPU_KERNELS": False})
    monkeypatch.setattr(torch_compat, "onednn_linear", lambda x, w, b: x @ w.T * 1.1)
    ours, verdict = trained("ours")
    assert verdict is None and torch.equal(ours, plain)
    assert torch.equal(predict(mlp(), DATA[0]), mlp()(DATA[0]))


def test_prediction_uses_them_unless_they_are_off(calls):
    predict(mlp(), DATA[0], overrides={"MODEL.CPU_KERNELS": False})
    assert not calls
    torch.testing.assert_close(predict(mlp(), DATA[0]), mlp()(DATA[0]))
    assert len(calls) == 2


@pytest.mark.skipif(bool(library.obstacle()), reason=str(library.obstacle()))
def test_prediction_uses_the_convolution_kernels(calls, monkeypatch):
    names = []
    monkeypatch.setattr(operators, "call", lambda *a: (names.append(a[0]), library.call(*a)))
    model = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32)).eval()
    model.to(memory_format=torch.channels_last).append(nn.Conv2d(32, 16, 3, padding=1))
    x = torch.randn(8, 16, 32, 32)
    exact = copy.deepcopy(model).double()(x.double())
    assert (predict(model, x) - exact).norm() <= 5e-6 * exact.norm()
    assert "convolve" in names
