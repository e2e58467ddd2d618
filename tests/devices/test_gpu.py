"""The engine's GPU paths. `dev.gpu_check` runs them, and rehearses most on the stand-in."""

import copy

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from toolkit.config import load_config
from toolkit.engine import DefaultTrainer, evaluate, fit, predict
from toolkit.modeling import MODEL_REGISTRY
from toolkit.runs import read_rows
from toolkit.testing import check_config, run_difference
from toolkit.testing.check import run_checks
from toolkit.utils import device

pytestmark = pytest.mark.gpu
real_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real GPU")

GPU = ["MODEL.DEVICE", "auto"]
PLAIN = ["MODEL.ARGS.noisy", False, "HOOKS", "[]", "CUDA.TF32", False]


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("dtype", ["", "bfloat16", "float16"])
def test_resume_is_exact(train, dtype, optimizer):
    opts = [*GPU, "DATALOADER.NUM_WORKERS", 2, "SOLVER.OPTIMIZER", optimizer]
    opts += ["SOLVER.AMP.ENABLED", True, "SOLVER.AMP.DTYPE", dtype] if dtype else []
    train("broken", *opts, fault="SIGTERM@5")
    assert run_difference(train("whole", *opts), train("broken", *opts)) is None


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "lars", "adabound"])
def test_a_run_moves_between_cpu_and_gpu(train, optimizer):
    opts = [*PLAIN, "SOLVER.OPTIMIZER", optimizer]
    train("moved", *opts, fault="SIGTERM@eval")
    moved = train("moved", *opts, "MODEL.DEVICE", device.accelerator().type)
    expected = read_rows(train("cpu", *opts))[-1]["loss"]
    assert read_rows(moved)[-1]["loss"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("case", ["late gradient", "sparse gradient", "first step overflows"])
def test_sgd_takes_the_steps_of_torchs_plain_one(case):
    from toolkit.solver import OPTIMIZER_REGISTRY

    def final_weights(build):
        torch.manual_seed(0)
        table = torch.nn.Embedding(5, 3, sparse=case == "sparse gradient").to(place)
        late = torch.nn.Parameter(torch.ones(3, device=place))
        optimizer = build([table.weight, late], lr=0.1, momentum=0.9, nesterov=True)
        scaler = torch.amp.GradScaler(place.type, enabled=case == "first step overflows")
        for step in range(3):
            optimizer.zero_grad()
            loss = table(torch.tensor([1, 1, 3], device=place)).square().sum()
            loss = loss + late.square().sum() if step or case != "late gradient" else loss
            scaler.scale(loss * (1e38 if scaler.is_enabled() and not step else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return table.weight.detach().cpu(), late.detach().cpu()

    place = device.select("auto")
    if case == "sparse gradient" and place.type == "standin":
        pytest.skip("the stand-in has no sparse tensors")
    torch.testing.assert_close(
        final_weights(OPTIMIZER_REGISTRY.get("sgd")), final_weights(torch.optim.SGD)
    )


@real_gpu
def test_the_quickstart_learns(tmp_path):
    trainer = DefaultTrainer(
        load_config("quickstart", ["OUTPUT_DIR", tmp_path, "SOLVER.AMP.ENABLED", True])
    )
    assert trainer.device.type == "cuda"
    assert trainer.train()["fashion_mnist_sample_test"]["accuracy"] > 0.87


@real_gpu
def test_the_timer_counts_work_that_a_step_only_queued(train):
    from toolkit.engine import HookBase

    class Slow(HookBase):
        def after_backward(self):
            torch.cuda._sleep(200_000_000)  # clock cycles, so at least 0.05 s below 4 GHz

    class Trainer(DefaultTrainer):
        def build_hooks(self):
            return [Slow()]

    rows = read_rows(train("slow", "MODEL.DEVICE", "cuda", trainer=Trainer))
    assert min(row["time/step"] for row in rows) > 0.05


@real_gpu
def test_the_quickstart_passes_the_check():
    check_config("quickstart")


@real_gpu
def test_a_kernel_without_a_deterministic_form_is_only_advice(toy_file, tmp_path):
    (tmp_path / "pooling.py").write_text("""
import toy, torch

@toy.MODEL_REGISTRY.register()
class Pooling(toy.Net):
    def forward(self, inputs):
        planes = super().forward(inputs)[:, None, None].expand(-1, 1, 5, -1)
        return torch.nn.functional.adaptive_avg_pool2d(planes, (2, 3)).mean((1, 2))
""")
    opts = ["PLUGINS", tmp_path / "pooling.py", "MODEL", "Pooling", "MODEL.DEVICE", "cuda"]
    findings = list(run_checks(str(toy_file), opts))
    assert [finding.problem for finding in findings] == [None] * 9
    assert "adaptive_avg_pool2d_backward_cuda has no deterministic form" in findings[1].advice[0]


class Sequences(torch.nn.Module):
    """Uses the two kernels whose results a GPU's generator and cuDNN's settings do not fix."""

    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(1, 64, num_layers=2, dropout=0.5, batch_first=True)
        self.attention = torch.nn.MultiheadAttention(64, 2, batch_first=True)
        self.out = torch.nn.Linear(64, 3)

    def forward(self, inputs):
        # Attention adds its gradients in a varying order only if there are many keys.
        repeats = 100 if inputs.is_cuda else 1
        states = self.lstm(inputs[..., None])[0].repeat(1, repeats, 1)
        return self.out(self.attention(states, states, states, need_weights=False)[0].mean(1))


@pytest.mark.parametrize("amp", [False, True])
def test_recurrent_dropout_and_attention_resume_exactly(train, amp):
    MODEL_REGISTRY.register(Sequences)
    opts = [*GPU, "MODEL", "Sequences", "SOLVER.AMP.ENABLED", amp]
    train("broken", *opts, fault="SIGTERM@5")
    whole = train("whole", *opts)
    assert run_difference(whole, train("broken", *opts)) is None
    assert "deterministic form" not in (whole / "log.txt").read_text()


@pytest.mark.parametrize("data_on_device", [False, True])
def test_fit_continues_a_built_optimizer_as_a_plain_loop_does(tmp_path, data_on_device):
    place = device.select("auto")
    torch.manual_seed(0)
    inputs, targets = torch.randn(8, 4), torch.randn(8, 2)
    models = [torch.nn.Linear(4, 2)]
    models.append(copy.deepcopy(models[0]))
    optimizers = [torch.optim.Adam(model.parameters(), 0.1) for model in models]

    def plain_steps(index, count):
        for _ in range(count):
            optimizers[index].zero_grad()
            torch.nn.functional.mse_loss(models[index](inputs), targets).backward()
            optimizers[index].step()

    plain_steps(0, 5)
    plain_steps(1, 1)  # The optimizer now has state, on the CPU.
    data = [each.to(place) if data_on_device else each for each in (inputs, targets)]
    options = {"epochs": 3, "batch_size": 8, "optimizer": optimizers[1], "output_dir": tmp_path}
    fit(models[1], TensorDataset(*data), loss=torch.nn.MSELoss(), scheduler="constant", **options)
    plain_steps(1, 1)
    torch.testing.assert_close(models[1].weight, models[0].weight, atol=1e-3, rtol=0)


@pytest.mark.parametrize("form", ["pair", "list", "loader"])
def test_data_on_the_device_gives_what_it_gives_from_the_cpu(tmp_path, form):
    def run(place):
        torch.manual_seed(0)
        model, inputs = torch.nn.Linear(4, 3), torch.randn(12, 4)
        pair = inputs.to(place), inputs[:, :3].argmax(1).to(place)
        rows = list(zip(*pair, strict=True))
        data = {"pair": pair, "list": rows, "loader": DataLoader(rows, 6)}[form]
        result = fit(model, data, val=data, epochs=2, output_dir=tmp_path / place.type)
        return result["val"], evaluate(model, data), predict(model, data)

    torch.testing.assert_close(run(device.select("auto")), run(device.CPU))
