"""`fit` on objects as researchers bring them, against plain PyTorch."""

import copy
import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from toolkit.checkpoint import load_weights
from toolkit.config import get_cfg
from toolkit.engine import HookBase, Preempted, fit, load_task
from toolkit.tasks import Task
from toolkit.utils import UserError

PLAIN_SGD = {"SOLVER.OPTIMIZER": "sgd", "SOLVER.OPTIMIZER.ARGS.momentum": 0, "SOLVER.BASE_LR": 0.1}
ONE_STEP = PLAIN_SGD | {
    "SOLVER.MAX_ITER": 1,
    "SOLVER.IMS_PER_BATCH": 8,
    "TENSORBOARD.ENABLED": False,
}


def points(count, seed=0):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :3].argmax(1))


def net():
    return nn.Sequential(nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Dropout(0.1), nn.Linear(64, 3))


def accuracy(model, data):
    inputs, labels = data.tensors
    return (model.eval()(inputs).argmax(1) == labels).float().mean().item()


class Signal(HookBase):
    def __init__(self, *numbers):
        self.numbers = numbers

    def after_step(self):
        for number in self.numbers if self.trainer.iter == 7 else ():
            os.kill(os.getpid(), number)


def test_it_needs_no_settings_and_can_be_called_twice(tmp_path, caplog):
    model, test, state = net(), points(99, seed=1), torch.get_rng_state()
    for _ in range(2):
        results = fit(model, points(1000), test=test)
    assert model.training and torch.equal(torch.get_rng_state(), state)
    assert [each.message for each in caplog.records if each.levelname == "WARNING"] == []
    assert results["test"]["accuracy"] == pytest.approx(accuracy(model, test))
    assert results["test"]["accuracy"] > 0.9
    assert sorted(path.name for path in (tmp_path / "output").iterdir()) == ["fit-1", "fit-2"]
    with pytest.raises(UserError, match="load_weights"):
        load_task("output/fit-2/model_final.pth")
    load_weights(fresh := net(), "output/fit-2/model_final.pth")
    torch.testing.assert_close(fresh.state_dict(), model.state_dict())


def test_numpy_numbers_are_regressed():
    inputs = torch.randn(640, 4).double().numpy()
    data, model = (inputs, inputs.sum(1)), nn.LazyLinear(1)
    assert fit(model, data, val=data, overrides={"SOLVER.BASE_LR": 0.1})["val"]["mse"] < 1e-3


@pytest.mark.parametrize("averaged", [False, True])
def test_the_model_holds_the_scored_weights_even_of_a_finished_run(averaged):
    wrong, test = points(60, seed=2), points(99, seed=1)
    wrong.tensors[1].copy_((wrong.tensors[1] + 1) % 3)  # so that the first weights are the best
    settings = {"OUTPUT_DIR": "run", "EMA.ENABLED": averaged, "SOLVER.IMS_PER_BATCH": 16}
    for model in net(), net():
        results = fit(model, points(64), val=wrong, test=test, overrides=settings, resume=True)
        assert results["test"]["accuracy"] == pytest.approx(accuracy(model, test))
        assert results["val"]["accuracy"] == pytest.approx(accuracy(model, wrong))


@pytest.mark.parametrize(
    "sampler", [None, WeightedRandomSampler(torch.arange(40) + 1, 30, generator=torch.Generator())]
)
def test_a_dataloader_and_a_built_optimizer_resume_exactly(sampler):
    def run(folder, *signals):
        model = copy.deepcopy(initial)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        loader = DataLoader(points(40), 10, shuffle=sampler is None, sampler=sampler)
        given = {"optimizer": optimizer, "hooks": [Signal(*signals)], "resume": True}
        fit(model, loader, overrides={"OUTPUT_DIR": folder}, **given)
        assert optimizer.param_groups[0]["lr"] == 0.01
        assert optimizer.state[model[0].weight]["step"] == (30 if sampler else 40)
        return model.state_dict()

    initial = net()
    with pytest.raises(Preempted):
        run("broken", signal.SIGINT)
    torch.testing.assert_close(run("broken"), run("whole"), rtol=0, atol=0)


def test_a_second_interrupt_leaves_the_process_alive():
    with pytest.raises(KeyboardInterrupt):
        fit(net(), points(200), hooks=[Signal(signal.SIGINT, signal.SIGINT)])


def test_a_misspelt_evaluator_is_refused_before_any_step():
    model = net()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(UserError, match="no evaluator named 'accuracy'"):
        fit(model, points(64), test=points(8), evaluators=["accuracy"])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "loss", [nn.MSELoss(), F.smooth_l1_loss, nn.BCEWithLogitsLoss(), nn.SoftMarginLoss()]
)
def test_a_column_of_outputs_meets_a_row_of_targets(loss):
    inputs, targets, model = torch.randn(8, 4), torch.rand(8), nn.Linear(4, 1)
    weight = model.weight.detach().clone()
    (gradient,) = torch.autograd.grad(loss(model(inputs)[:, 0], targets), model.weight)
    fit(model, (inputs, targets), loss=loss, overrides=ONE_STEP | {"SOLVER.WEIGHT_DECAY": 0})
    torch.testing.assert_close(model.weight.detach(), weight - 0.1 * gradient)


def test_a_torchmetrics_object_scores_the_whole_dataset():
    metric = pytest.importorskip("torchmetrics").Accuracy("multiclass", num_classes=3)
    model, test = net(), points(99, seed=1)
    results = fit(model, points(64), test=test, evaluators=[metric])
    assert results["test"]["multiclassaccuracy"] == pytest.approx(accuracy(model, test))


def test_parameters_that_a_built_optimizer_lacks_are_named(caplog):
    model = net()
    fit(model, points(64), optimizer=torch.optim.SGD(model[3].parameters(), 0.1))
    assert "lacks 4 trainable parameter(s), such as model.0.weight" in caplog.text


@pytest.mark.parametrize(
    ("columns", "given", "message"),
    [
        (lambda x, y: (x,), {}, "but got 1 item"),
        (lambda x, y: (x, x, y), {}, "but got 3 item"),
        (lambda x, y: (x, y + 1), {}, "the label 3, but the model has 3 output"),
        (lambda x, y: (x, y[:, None]), {"loss": F.cross_entropy}, r"not \(\d+, 1\)"),
        (lambda x, y: (x, y), {"loss": nn.CrossEntropyLoss(reduction="none")}, "one value"),
        (lambda x, y: (x, y), {"overrides": {"MODEL.ARGS.depth": 3}}, "Remove MODEL.ARGS"),
        (lambda x, y: (x, y), {"evaluators": [nn.MSELoss]}, "takes functions of"),
    ],
)
def test_misfits_are_explained(columns, given, message):
    data = TensorDataset(*columns(*points(64).tensors))
    with pytest.raises(UserError, match=message):
        fit(net(), data, test=data, **given)


def test_another_loss_cannot_resume_a_run():
    settings = {"overrides": {"OUTPUT_DIR": "run"}, "resume": True}
    with pytest.raises(Preempted):
        fit(
            net(),
            points(200),
            loss=nn.CrossEntropyLoss(),
            hooks=[Signal(signal.SIGTERM)],
            **settings,
        )
    with pytest.raises(UserError, match="began with the loss"):
        fit(net(), points(200), loss=nn.CrossEntropyLoss(label_smoothing=0.1), **settings)


def test_a_task_trains_in_place():
    class Mean(Task):
        def __init__(self, cfg):
            super().__init__(cfg, {})
            self.model = nn.Linear(4, 1)

        def loss(self, batch):
            return (self.model(batch[0]) - 5).square().mean()

    task = Mean(get_cfg())
    fit(task, points(1280), overrides={"SOLVER.BASE_LR": 0.05})
    assert task.model.bias.item() == pytest.approx(5, abs=0.05)


class Wrapped(nn.Linear):
    def __init__(self, form):
        super().__init__(4, 3)
        self.form = form

    def forward(self, inputs, targets=None):
        logits = super().forward(inputs)
        return self.form(logits, None if targets is None else F.cross_entropy(logits, targets))


@pytest.mark.parametrize(
    "form",
    [
        lambda logits, loss: (logits, loss),
        lambda logits, loss: (loss, logits),
        lambda logits, loss: {"loss": loss, "logits": logits},
        lambda logits, loss: {"logits": logits, "features": logits * 2},
        lambda logits, loss: [logits],
        lambda logits, loss: logits,
    ],
)
@pytest.mark.parametrize("loss", [None, F.cross_entropy])
def test_models_are_taken_as_they_are_written(form, loss):
    model, data = Wrapped(form), points(8)
    (gradient,) = torch.autograd.grad(
        F.cross_entropy(F.linear(data.tensors[0], model.weight, model.bias), data.tensors[1]),
        model.weight,
    )
    expected = model.weight - 0.1 * gradient
    results = fit(model, data, test=data, loss=loss, overrides=ONE_STEP)["test"]
    torch.testing.assert_close(model.weight, expected)
    logits = F.linear(data.tensors[0], model.weight, model.bias)
    assert results["loss"] == pytest.approx(F.cross_entropy(logits, data.tensors[1]).item())


def test_a_dict_of_losses_that_comes_only_in_training_mode():
    class Detector(nn.Linear):
        def forward(self, inputs, targets=None):
            outputs = super().forward(inputs)
            if not self.training:
                return [{"scores": row} for row in outputs]
            return {"class": F.cross_entropy(outputs, targets), "size": outputs.square().mean()}

    model, data = Detector(4, 3), points(8)
    expected = (
        model.weight
        - 0.1 * torch.autograd.grad(sum(model(*data.tensors).values()), model.weight)[0]
    )
    results = fit(model, data, val=points(5, seed=1), overrides=ONE_STEP)
    assert results == {"val": {"num_samples": 5}} and results.best_step is None
    torch.testing.assert_close(model.weight, expected)


@pytest.fixture
def gpt():
    transformers = pytest.importorskip("transformers")
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(
        vocab_size=11, n_positions=9, n_embd=8, n_layer=2, n_head=2, **rates
    )
    return transformers.GPT2LMHeadModel(config)


def sentences():
    tokens = torch.randint(11, (8, 9))
    mask = torch.arange(9) < torch.arange(2, 10)[:, None]
    batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}
    return batch, [{name: rows[i] for name, rows in batch.items()} for i in range(8)]


@pytest.mark.parametrize(
    "more", [{}, {"SOLVER.ACCUMULATION_STEPS": 3}, {"MODEL.CHECKPOINT_ACTIVATIONS": "GPT2Block"}]
)
def test_a_transformers_model_takes_the_plain_loops_step(gpt, more):
    batch, items = sentences()
    plain = copy.deepcopy(gpt)
    plain(**batch).loss.backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    results = fit(gpt, items, test=items, overrides=ONE_STEP | more | {"TEST.IMS_PER_BATCH": 3})
    torch.testing.assert_close(gpt.state_dict(), plain.state_dict())
    assert results["test"]["loss"] == pytest.approx(plain(**batch).loss.item(), rel=1e-5)


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("name", ["Mine", "MineForCausalLM"])
def test_whether_a_model_shifts_its_labels_is_found_by_trial(name, shift):
    def forward(self, input_ids, attention_mask, labels):
        logits = F.embedding(input_ids, self.weight)[:, : 9 - shift]
        return F.cross_entropy(logits.transpose(1, 2), labels[:, shift:])

    model, (batch, items) = type(name, (nn.Embedding,), {"forward": forward})(11, 11), sentences()
    expected = model.weight - 0.1 * torch.autograd.grad(model(**batch), model.weight)[0]
    fit(model, items, overrides=ONE_STEP | {"SOLVER.ACCUMULATION_STEPS": 4})
    torch.testing.assert_close(model.weight, expected)


def test_outputs_that_the_loss_leaves_out_are_warned_of(caplog):
    class WithFeatures(nn.Sequential):
        def forward(self, inputs):
            return (features := self[0](inputs)), self[1](features)

    fit(WithFeatures(nn.Linear(4, 5), nn.Linear(5, 3)), points(8), overrides=ONE_STEP)
    assert (
        "returns 2 tensors, and the loss and the metrics use only one, of shape (8, 5)"
        in caplog.text
    )


@pytest.mark.parametrize("amp", [False, True])
def test_a_bfloat16_model_trains_in_float32(gpt, amp):
    settings = {"SOLVER.MAX_ITER": 2, "SOLVER.BASE_LR": 1e-5}
    before = gpt.bfloat16().transformer.ln_f.weight.float()
    fit(gpt, sentences()[1], overrides=settings | {"SOLVER.AMP.ENABLED": amp})
    assert (gpt.transformer.ln_f.weight != before).all()


@pytest.mark.slow
def test_under_torchrun_it_can_be_called_twice(tmp_path):
    (tmp_path / "script.py").write_text("""
import os, torch
from toolkit.engine import fit
torch.manual_seed(0)
inputs, model = torch.randn(200, 4), torch.nn.Linear(4, 2)
for _ in range(2):
    overrides = {"DATASETS.VAL_FRACTION": 0.2, "MODEL.DEVICE": "cpu"}
    results = fit(model, (inputs, (inputs[:, 0] > 0).long()), overrides=overrides)
torch.save((model.state_dict(), results), f"{os.environ.get('RANK', 'alone')}.pth")
""")
    subprocess.run([sys.executable, "script.py"], check=True)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, "script.py"], check=True)
    alone, *ranks = (torch.load(f"{name}.pth") for name in ("alone", 0, 1))
    torch.testing.assert_close(ranks, [alone] * 2)
    assert len(list((tmp_path / "output").iterdir())) == 4


@pytest.mark.slow
def test_a_test_stream_that_processes_cannot_divide_is_refused_before_training(tmp_path):
    (tmp_path / "script.py").write_text("""
import os, torch
from toolkit.engine import fit, launch
from toolkit.utils import UserError

class Unseeded(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (torch.tensor([float(int.from_bytes(os.urandom(3)))]) for _ in range(8))

def step(model, batch):
    assert not model.training
    return model(batch).mean()

def main():
    try:
        fit(torch.nn.Linear(1, 1), torch.randn(8, 1), test=Unseeded(), step=step)
    except UserError as error:
        print(error)

launch(main, 2, start_method="fork")
""")
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert result.stdout.count("An evaluation stream") == 2, result.stderr
