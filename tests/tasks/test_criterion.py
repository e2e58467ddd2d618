"""Any loss gives the whole batch's step and the whole dataset's value, or is refused."""

import copy
import functools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from toolkit.engine import DefaultTrainer, evaluate, fit
from toolkit.evaluation import Evaluator
from toolkit.modeling import LOSS_REGISTRY, MODEL_REGISTRY
from toolkit.runs import read_rows
from toolkit.solver import OptimizerSpec
from toolkit.tasks import TASK_REGISTRY, Criterion, Phase, SupervisedTask, Task
from toolkit.utils import UserError, comm

STEP = {"SOLVER.MAX_ITER": 1, "SOLVER.IMS_PER_BATCH": 12, "SOLVER.OPTIMIZER": "sgd"}
STEP |= {"SOLVER.OPTIMIZER.ARGS.momentum": 0, "SOLVER.BASE_LR": 1, "SOLVER.WEIGHT_DECAY": 0}
STEP |= {"DATALOADER.SAMPLER": "sequential", "TENSORBOARD.ENABLED": False, "OUTPUT_DIR": "run"}
STEP |= {"DATALOADER.NUM_WORKERS": 0, "TEST.IMS_PER_BATCH": 5}
IN_CHUNKS = STEP | {"SOLVER.ACCUMULATION_STEPS": 4}
INPUTS = torch.randn(12, 4, generator=torch.Generator().manual_seed(0))
# The first chunk has no ignored label, and the second has no other.
LABELS = torch.tensor([0, 1, 2, -100, -100, -100, 2, -100, 2, 1, -100, -100])
NUMBERS = INPUTS[:, :3] * torch.arange(12.0)[:, None]
WEIGHT = torch.tensor([1.0, 2, 5])


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def total(loss):
    return sum(loss.values()) if isinstance(loss, dict) else loss


def stepped(module, loss):
    """The weights after one plain step of SGD at a rate of 1."""
    module = copy.deepcopy(module)
    value = total(loss(module))
    value.backward()
    torch.optim.SGD(module.parameters(), 1).step()
    return module, value.item()


def contrastive(outputs, labels):
    alike = (labels[:, None] == labels).float()
    return F.cross_entropy(outputs @ outputs.T, alike / alike.sum(1, keepdim=True))


class Focal(nn.CrossEntropyLoss):
    """It inherits a `weight`, but does not divide by it."""

    def forward(self, outputs, targets):
        return F.cross_entropy(outputs, targets, self.weight, reduction="none").square().mean()


class Declared(nn.Module):
    def forward(self, outputs, targets):
        labelled = F.cross_entropy(outputs, targets)
        return {"labelled": labelled, "all": outputs.square().mean()}

    def count(self, targets):
        return {"labelled": (targets >= 0).sum()}


class NoMetrics(Evaluator):
    """Stands in for the classification evaluator, which reports a cross-entropy as `loss`."""

    def process(self, inputs, outputs):
        pass

    def evaluate(self):
        return {}


LOSSES = {
    "lambda": (lambda o, t: F.cross_entropy(o, t), LABELS),
    "partial": (functools.partial(F.cross_entropy, weight=WEIGHT), LABELS),
    "half_ignored": (nn.CrossEntropyLoss(), LABELS.where(torch.arange(12) < 6, -100)),
    "numbers": (nn.MSELoss(), NUMBERS),
    "subclass": (Focal(WEIGHT), LABELS),
    "declared": (Declared(), LABELS),
    "rmse": (lambda o, t: F.mse_loss(o, t).sqrt(), NUMBERS),
    "terms": (lambda o, t: {"worst": (o - t).abs().max(), "spread": o.var(0).mean()}, NUMBERS),
    "contrastive": (contrastive, LABELS),
    "gathering": (lambda o, t: comm.all_gather_with_grad(o - t).std(), NUMBERS),
}


@pytest.mark.parametrize("name", LOSSES)
def test_any_loss_is_exact_in_chunks_and_in_evaluation(name):
    (loss, targets), model = LOSSES[name], nn.Linear(4, 3)
    expected, value = stepped(model, lambda model: loss(model(INPUTS), targets))
    data = INPUTS, targets
    results = fit(model, data, test=data, loss=loss, evaluators=[NoMetrics()], overrides=IN_CHUNKS)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert read_rows(Path("run"))[0]["loss"] == pytest.approx(value, rel=1e-5)
    after = total(loss(model(INPUTS), targets)).item()
    assert results["test"]["loss"] == pytest.approx(after, rel=1e-5)


def test_a_step_that_calls_cross_entropy_reports_the_whole_datasets_loss():
    model, data = nn.Linear(4, 3), (INPUTS, LABELS)

    def step(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1], WEIGHT)

    results = fit(model, data, test=data, step=step, overrides=STEP)
    assert results["test"]["loss"] == pytest.approx(step(model, data).item(), rel=1e-5)


class Tempered(nn.Module):
    """A loss with a parameter and a state of its own."""

    def __init__(self):
        super().__init__()
        self.scale, self.calls = nn.Parameter(torch.tensor(0.5)), 0

    def forward(self, outputs, targets):
        self.calls += 1
        return contrastive(outputs * self.scale, targets)


def test_a_loss_over_the_whole_batch_runs_once_and_trains_its_own_parameters():
    both = nn.ModuleList([nn.Linear(4, 3), Tempered()])
    expected, _ = stepped(both, lambda both: both[1](both[0](INPUTS), LABELS))
    fit(both[0], (INPUTS, LABELS), loss=both[1], overrides=IN_CHUNKS)
    torch.testing.assert_close(both.state_dict(), expected.state_dict())
    assert both[1].calls == 1


def test_cached_gradients_belong_to_the_same_dropout_and_batch_norm_counts_once():
    model, seen = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 3)), {}
    before = copy.deepcopy(model[2])

    def remember(_, inputs):
        if torch.is_grad_enabled():
            seen[len(seen)] = inputs[0].detach()

    model[2].register_forward_pre_hook(remember)
    fit(model, (INPUTS, LABELS), loss=contrastive, overrides=IN_CHUNKS)
    dropped = torch.cat(list(seen.values())[-4:])
    expected, _ = stepped(before, lambda layer: contrastive(layer(dropped), LABELS))
    torch.testing.assert_close(model[2].state_dict(), expected.state_dict())
    assert model[0].num_batches_tracked == 4 and (dropped == 0).any()


def padded(samples):
    tokens = pad_sequence(samples, batch_first=True)
    return tokens, pad_sequence([each % 3 for each in samples], True, -100)


SENTENCES = [torch.arange(1 + index * 5 % 7) for index in range(12)]


def test_chunks_that_are_padded_to_different_lengths():
    def loss(outputs, targets):
        return F.cross_entropy(outputs.transpose(1, 2), targets)

    model, (tokens, labels) = nn.Embedding(7, 3), padded(SENTENCES)
    expected, _ = stepped(model, lambda model: loss(model(tokens), labels))
    train, test = (DataLoader(SENTENCES, size, collate_fn=padded) for size in (12, 1))
    results = fit(model, train, test=test, loss=loss, overrides=IN_CHUNKS)
    torch.testing.assert_close(model.weight, expected.weight)
    assert results["test"]["loss"] == pytest.approx(loss(model(tokens), labels).item(), rel=1e-5)


def test_a_loss_that_sees_the_padding_is_refused_in_chunks():
    train = DataLoader(SENTENCES, 12, collate_fn=padded)
    with pytest.raises(UserError, match=r"padding changes the loss.*count\(targets\)"):
        fit(nn.Embedding(7, 3), train, loss=lambda o, t: o.square().mean(), overrides=IN_CHUNKS)


@pytest.mark.parametrize(
    ("loss", "meant"),
    [
        (lambda o, t: ((o - t) ** 2).mean(), F.mse_loss),
        (lambda o, t: F.l1_loss(o, t), F.l1_loss),
        (lambda o, t: ((o[:, 0] - t) ** 2).mean(), F.mse_loss),
        (nn.MSELoss(), F.mse_loss),
        (nn.SoftMarginLoss(), F.soft_margin_loss),
        (
            lambda o, t: ((o - o.T) * (t[:, None] > t)).sigmoid().mean(),
            lambda o, t: ((o[:, None] - o) * (t[:, None] > t)).sigmoid().mean(),
        ),
    ],
)
def test_a_column_of_outputs_is_not_broadcast_against_a_row_of_targets(loss, meant):
    model, targets = nn.Linear(4, 1), NUMBERS[:, 0]
    expected, _ = stepped(model, lambda model: meant(model(INPUTS)[:, 0], targets))
    fit(model, (INPUTS, targets), loss=loss, overrides=STEP)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


class Speech(nn.Embedding):
    def forward(self, tokens, labels):
        frames = super().forward(tokens).log_softmax(2).transpose(0, 1)
        lengths = torch.full((len(tokens),), 9), (labels >= 0).sum(1)
        return F.ctc_loss(frames, labels[labels >= 0], *lengths, reduction=self.reduction)


class PaddedWithZeros(nn.Embedding):
    def forward(self, tokens, labels):
        logits = super().forward(tokens)[:, :4].transpose(1, 2)
        fit = F.cross_entropy(logits, labels.clamp(min=0), ignore_index=0, reduction=self.reduction)
        return {"fit": fit, "size": logits.square().mean()}


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("kind", [Speech, PaddedWithZeros])
def test_a_models_own_loss_has_the_denominator_of_the_function_that_it_calls(kind, reduction):
    model, tokens = kind(7, 5), torch.randint(7, (12, 9))
    model.reduction, padding = reduction, -100 if kind is Speech else 0
    labels = torch.randint(1, 5, (12, 4)).where(torch.arange(4) < 1 + LABELS[:, None] % 4, padding)
    expected, _ = stepped(model, lambda model: model(tokens, labels))
    results = fit(model, (tokens, labels), test=(tokens, labels), overrides=IN_CHUNKS)
    torch.testing.assert_close(model.weight, expected.weight)
    if reduction == "mean":
        after = total(model(tokens, labels)).item()
        assert results["test"]["loss"] == pytest.approx(after, rel=1e-5)


def mirror_terms(model, criterion, inputs, targets):
    logits, mirrored = model(inputs), model(inputs.flip(1))
    return {"labels": criterion(logits, targets), "mirror": 2 * F.mse_loss(logits, mirrored)}


def one_total(model, criterion, inputs, targets):
    return sum(mirror_terms(model, criterion, inputs, targets).values())


def other_targets(model, criterion, inputs, targets):
    shifted = (targets.clamp(min=0) + 1) % 3
    return criterion(model(inputs), shifted) + 0.5 * criterion(model(-inputs), targets)


def no_criterion(model, criterion, inputs, targets):
    return model(inputs).square().mean()


LOSS_REGISTRY.register(lambda: nn.CrossEntropyLoss(WEIGHT), name="test_weighted")
LOSS_REGISTRY.register(lambda: Focal(WEIGHT), name="test_unknown")
MODEL_REGISTRY.register(lambda: nn.Linear(4, 3), name="test_linear")


@TASK_REGISTRY.register(name="test_replaced_loss")
class ReplacedLoss(SupervisedTask):
    @classmethod
    def build_dataset(cls, cfg, spec, key):
        return list(zip(INPUTS, LABELS, strict=True))

    def loss(self, batch):
        return self.compute(self.model, self.criterion, *batch)


@pytest.mark.parametrize("compute", [mirror_terms, one_total, other_targets, no_criterion])
@pytest.mark.parametrize("loss", ["test_weighted", "test_unknown"])
def test_a_subclass_may_combine_its_criterion_with_other_terms(toy_cfg, compute, loss):
    settings = IN_CHUNKS | {"TASK": "test_replaced_loss", "MODEL": "test_linear", "LOSS": loss}
    settings |= {"TEST.EVALUATORS": [], "HOOKS": [], "EMA.ENABLED": False, "SOLVER.WARMUP": 0}
    settings |= {"SOLVER.CLIP_GRAD_NORM": 0, "DATASETS.VAL": [], "DATASETS.TEST": "toy_points_test"}
    trainer = DefaultTrainer(toy_cfg("run", *(word for pair in settings.items() for word in pair)))
    task, plain = trainer.task, LOSS_REGISTRY.get(loss)()
    task.compute = compute
    expected, _ = stepped(task.model, lambda model: compute(model, plain, INPUTS, LABELS))
    results = trainer.train()["toy_points_test"]
    torch.testing.assert_close(task.model.state_dict(), expected.state_dict())
    after = total(compute(task.model, plain, INPUTS, LABELS)).item()
    assert results["loss"] == pytest.approx(after, rel=1e-5)


def test_a_criterion_passes_its_loss_s_attributes_through():
    criterion = Criterion(nn.CrossEntropyLoss(ignore_index=7))
    criterion.label_smoothing = 0.5
    assert (criterion.ignore_index, criterion.function.label_smoothing) == (7, 0.5)
    assert (criterion.kind, Criterion(Focal()).kind) == ("classes", None)


class KeepsItsFakes(Task):
    def __init__(self):
        super().__init__()
        self.model, self.critic = nn.Linear(4, 3), nn.Linear(3, 1)

    def judge(self, batch):
        self.fake = self.model(batch[0])
        return F.softplus(self.critic(self.fake.detach())).mean()

    def forge(self, batch):
        return F.softplus(-self.critic(self.fake)).mean() + F.l1_loss(
            self.model(batch[0]), batch[1]
        )

    def phases(self):
        return [Phase("judge", self.judge, ["critic"]), Phase("forge", self.forge)]

    def optimizer_specs(self):
        return {"model": OptimizerSpec(self.model), "critic": OptimizerSpec(self.critic)}


def test_a_tensor_that_is_kept_for_a_later_phase_has_its_graph():
    task, plain = KeepsItsFakes(), KeepsItsFakes()
    plain.load_state_dict(task.state_dict())
    for loss, module in (plain.judge, plain.critic), (plain.forge, plain.model):
        plain.zero_grad()
        loss((INPUTS, NUMBERS)).backward()
        torch.optim.SGD(module.parameters(), 1).step()
    fit(task, (INPUTS, NUMBERS), overrides=STEP)
    torch.testing.assert_close(task.state_dict(), plain.state_dict())
    with pytest.raises(UserError, match="kept from another chunk"):
        fit(KeepsItsFakes(), (INPUTS, NUMBERS), overrides=IN_CHUNKS | {"OUTPUT_DIR": "split"})


def test_small_evaluation_batches_are_scored_together():
    class Reusing(nn.Linear):
        """Writes the outputs of every batch into one tensor."""

        def forward(self, inputs):
            return shared[: len(inputs)].copy_(super().forward(inputs))

    sizes, shared, model = [], torch.zeros(5, 3), Reusing(4, 3)
    loss = nn.CrossEntropyLoss(WEIGHT)
    loss.register_forward_pre_hook(lambda _, arguments: sizes.append(len(arguments[0])))
    results = evaluate(model, (INPUTS, LABELS), loss=loss, batch_size=5)
    assert 10 in sizes and 5 not in sizes
    outputs, kept = F.linear(INPUTS, model.weight, model.bias), LABELS >= 0
    assert results["loss"] == pytest.approx(loss(outputs, LABELS).item(), rel=1e-6)
    assert results["accuracy"] == (outputs.argmax(1) == LABELS)[kept].double().mean()


@pytest.mark.slow
def test_any_loss_is_exact_on_two_processes(tmp_path):
    (tmp_path / "script.py").write_text(f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
from test_criterion import *
from toolkit.engine import HookBase
from toolkit.engine.parallel import placement
for chunks, uses_ddp in (2, True), (1, False), (2, False):
    placement._SMALL_MODEL_BYTES = 0 if uses_ddp else 1 << 20
    for name, (loss, targets) in (LOSSES | {{"tempered": (Tempered(), LABELS)}}).items():
        torch.manual_seed(0)
        model, data = nn.Linear(4, 3), (INPUTS[:11], targets[:11])
        both = nn.ModuleList([model, *([loss] if name == "tempered" else [])])
        used = lambda both: both[1] if name == "tempered" else loss
        with comm.alone():
            expected, before = stepped(both, lambda both: used(both)(both[0](data[0]), data[1]))
        settings = STEP | {{"SOLVER.ACCUMULATION_STEPS": chunks, "SOLVER.IMS_PER_BATCH": 11}}
        settings["OUTPUT_DIR"] = f"{{name}}{{chunks}}{{uses_ddp}}"
        given = dict(test=data, loss=loss, evaluators=[NoMetrics()], overrides=settings)
        results = fit(model, data, **given)
        torch.testing.assert_close(both.state_dict(), expected.state_dict(), msg=name)
        with comm.alone():
            after = total(loss(model(data[0]), data[1])).item()
        assert results["test"]["loss"] == pytest.approx(after, rel=1e-5), name
        assert results.history["loss"][0] == pytest.approx(before, rel=1e-5), name

class Branches(nn.ModuleList):  # Only rank 0 uses the second layer, and no rank the third.
    def forward(self, inputs):
        is_first = (inputs == INPUTS[0]).all(1, keepdim=True)
        return self[0](inputs) + (self[1](inputs) * is_first if is_first.any() else 0)

class SeesNoGradient(HookBase):
    def after_backward(self):
        assert self.trainer.model[2].weight.grad is None

torch.manual_seed(0)
model = Branches(nn.Linear(4, 3) for _ in range(3))
step = lambda model, batch: F.mse_loss(model(batch[0]), batch[1])
expected, _ = stepped(model, lambda model: step(model, (INPUTS[:9], NUMBERS[:9])))
smaller = [list(range(9))]  # This batch has fewer samples than were planned.
loader = DataLoader(torch.utils.data.TensorDataset(INPUTS, NUMBERS), batch_sampler=smaller)
settings = STEP | {{"OUTPUT_DIR": "step", "DATALOADER.SAMPLER": "shuffle"}}
fit(model, loader, step=step, overrides=settings, hooks=[SeesNoGradient()])
torch.testing.assert_close(model.state_dict(), expected.state_dict())
""")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, "script.py"], check=True, timeout=600)
