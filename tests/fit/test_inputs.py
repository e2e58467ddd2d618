"""What a caller hands to `fit`, `evaluate` and `predict` is used, or refused."""

import copy
import functools
import json
import os
import signal

import numpy as np
import pandas
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn import metrics as sk
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, TensorDataset

from toolkit.config import get_cfg, load_config
from toolkit.engine import DefaultTrainer, HookBase, Preempted, evaluate, fit, predict
from toolkit.evaluation import GatheringEvaluator
from toolkit.modeling import MODEL_REGISTRY
from toolkit.tasks import Task
from toolkit.utils import UserError

INPUTS = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
LABELS = INPUTS[:, :3].argmax(1)
DATA = INPUTS, LABELS
SETS = (INPUTS[:, :3] > 0).float()


class Stop(HookBase):
    def __init__(self, step):
        self.step = step

    def after_step(self):
        if self.trainer.iter == self.step:
            os.kill(os.getpid(), signal.SIGTERM)


# Schedulers and optimizers


@pytest.mark.parametrize("kind", ["sequence", "plateau"])
def test_a_scheduler_resumes_exactly_even_with_the_same_objects(kind):
    def objects():
        model = copy.deepcopy(initial)
        optimizer = SGD(model.parameters(), 0.5, momentum=0.9)
        if kind == "plateau":
            return model, lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        parts = [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.ExponentialLR(optimizer, 0.9)]
        sequence = lr_scheduler.SequentialLR(optimizer, parts, [5])
        return model, {"scheduler": sequence, "interval": "step"}

    def run(folder, model, scheduler, stop=None):
        given = {"output_dir": folder, "resume": True, "overrides": {"LOG_PERIOD": 1}}
        val = INPUTS, (LABELS + 1) % 3
        return fit(model, DATA, val=val, scheduler=scheduler, hooks=[Stop(stop)], **given)

    initial = nn.Linear(4, 3)
    whole, same = run("whole", *objects()).history, objects()
    with pytest.raises(Preempted, match=r"/broken\. .* resume=True"):
        run("broken", *same, stop=8)
    resumed = run("broken", *same).history
    assert len(set(whole["lr"])) > 5
    assert (resumed["lr"], resumed["loss"]) == (whole["lr"], whole["loss"])


@pytest.mark.parametrize(
    ("scheduler", "passed", "message"),
    [
        (lambda each: lr_scheduler.LambdaLR(each, lambda step: step / 9), False, "is attached"),
        (lambda each: lr_scheduler.CosineAnnealingLR(each, 10), True, "epochs or batches"),
        (lambda each: lr_scheduler.StepLR(each, 1, 0.1), True, "epochs or batches"),
        (lambda each: lr_scheduler.StepLR(each, 7, 0.9), True, "epochs or batches"),
        (lambda each: lr_scheduler.MultiStepLR(each, [5, 15]), True, "epochs or batches"),
        (lambda each: lr_scheduler.ExponentialLR(each, 0.99), True, "epochs or batches"),
        (lambda each: lr_scheduler.CosineAnnealingWarmRestarts(each, 5), True, "epochs or batches"),
        (lambda each: lr_scheduler.LambdaLR(each, lambda epoch: 0.9**epoch), True, "epochs or"),
        (lambda each: lr_scheduler.PolynomialLR(each, 10), True, "epochs or batches"),
        (lambda each: lr_scheduler.LinearLR(each, 1, 0, 10), True, "epochs or batches"),
        (
            lambda each: lr_scheduler.SequentialLR(
                each, [lr_scheduler.LinearLR(each), lr_scheduler.CosineAnnealingLR(each, 8)], [2]
            ),
            True,
            "epochs or batches",
        ),
        (lambda each: lr_scheduler.OneCycleLR(each, 0.1, 15), True, "total_steps=20"),
        (lr_scheduler.ReduceLROnPlateau, True, "needs validation data"),
    ],
)
def test_a_scheduler_that_would_give_other_rates_is_refused(scheduler, passed, message):
    model = nn.Linear(4, 3)
    optimizer = SGD(model.parameters(), 0.1)
    built = scheduler(optimizer)
    with pytest.raises(UserError, match=message):
        fit(model, DATA, optimizer=optimizer, scheduler=built if passed else None)


@pytest.mark.parametrize(
    "build",
    [
        lambda each: lr_scheduler.CosineAnnealingLR(each, 20),
        lambda each: lr_scheduler.StepLR(each, 12),
        lambda each: lr_scheduler.LambdaLR(each, lambda step: min(step / 4, 1)),
    ],
)
def test_a_scheduler_whose_lengths_are_batches_needs_no_interval(build):
    model, plain = nn.Linear(4, 3), build(SGD([torch.zeros(1)], 0.1))
    scheduler = build(SGD(model.parameters(), 0.1))
    for rate in fit(model, DATA, scheduler=scheduler, overrides={"LOG_PERIOD": 1}).history["lr"]:
        assert [rate] == pytest.approx(plain.get_last_lr())
        plain.optimizer.step(), plain.step()


def test_a_scheduler_from_a_script_with_more_epochs_is_refused():
    with pytest.raises(UserError, match="epochs or batches"):
        scheduler = functools.partial(lr_scheduler.StepLR, step_size=7)
        fit(nn.Linear(4, 3), DATA, scheduler=scheduler, epochs=2, batch_size=1)


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda model: Adam(model.parameters(), 0.3, weight_decay=0.01), "adam"),
        (lambda model: lambda weights: SGD(weights, 0.3, weight_decay=0.01), "sgd"),
        (
            lambda model: Adam(
                [{"params": model.weight}, {"params": model.bias, "lr": 1}], 0.3, weight_decay=0.01
            ),
            "given/Adam",
        ),
    ],
)
def test_the_optimizer_is_recorded(build, name):
    model = nn.Linear(4, 3)
    result = fit(model, DATA, optimizer=build(model), epochs=1)
    solver = load_config(result.output_dir / "config.yaml").SOLVER
    assert (name, 0.3, 0.01) == (solver.OPTIMIZER.NAME, solver.BASE_LR, solver.WEIGHT_DECAY)


def test_an_optimizer_keeps_the_groups_that_it_may_share_with_another():
    model = nn.Linear(4, 3)
    optimizer = Adam(model.parameters())
    (group,) = optimizer.param_groups
    for _ in range(2):
        fit(model, DATA, optimizer=optimizer, epochs=1)
        assert optimizer.param_groups[0] is group


def test_a_finished_run_answers_only_the_same_call():
    def run(rate=0.1, weight=1.0):
        model = nn.Linear(4, 3)
        given = {"optimizer": Adam(model.parameters(), rate), "output_dir": "run", "resume": True}
        return fit(
            model, DATA, val=DATA, step=lambda m, b: weight * m(b[0]).square().mean(), **given
        )

    assert run() == run()
    with pytest.raises(UserError, match="BASE_LR"):
        run(rate=0.05)
    with pytest.raises(UserError, match="`step` has changed"):
        run(weight=2.0)


def test_one_setting_leaves_the_other_defaults(tmp_path):
    (tmp_path / "mine.yaml").write_text("SOLVER: {MAX_EPOCHS: 1}")
    result = fit(nn.Linear(4, 3), DATA, config="mine.yaml", evaluators=None, hooks=None)
    solver = load_config(result.output_dir / "config.yaml").SOLVER
    assert (solver.OPTIMIZER.NAME, solver.BASE_LR, solver.IMS_PER_BATCH) == ("adamw", 1e-3, 20)
    with pytest.raises(UserError, match="`epochs` settles"):
        fit(nn.Linear(4, 3), DATA, epochs=2, overrides={"SOLVER.MAX_ITER": 3})


def test_trained_weights_are_not_initialised_again():
    class Centred(nn.Linear):
        def initialize_from_data(self, inputs):
            self.bias.zero_()

    model = Centred(4, 3)
    fit(model, DATA, epochs=1, lr=0.1)
    trained = model.bias.clone()
    fit(model, DATA, epochs=1, lr=0.0)
    assert trained.all() and torch.equal(model.bias, trained)


def test_a_trained_task_does_not_load_its_first_weights_again(tmp_path):
    class Mine(Task):
        def loss(self, batch):
            return self.model(batch).square().mean()

    torch.save(nn.Linear(4, 1).state_dict(), "first.pth")
    cfg = get_cfg()
    cfg.merge_from_list(["MODEL.WEIGHTS", "first.pth", "DATALOADER.NUM_WORKERS", 0])
    task = Mine(cfg)
    task.model = nn.Linear(4, 1)
    fit(task, INPUTS, epochs=1, batch_size=8)
    trained = task.model.weight.clone()
    fit(task, INPUTS, epochs=1, batch_size=8, lr=0.0)
    assert torch.equal(task.model.weight, trained)


# DataLoaders


@pytest.mark.parametrize("size", [33, 37])
def test_a_last_partial_batch_is_accumulated_exactly(size):
    models = [nn.Linear(4, 3)]
    models.append(copy.deepcopy(models[0]))
    loader = DataLoader(TensorDataset(INPUTS[:size], LABELS[:size]), 16)
    for model, chunks in zip(models, (1, 3), strict=True):
        fit(model, loader, optimizer="sgd", lr=0.1, overrides={"SOLVER.ACCUMULATION_STEPS": chunks})
    torch.testing.assert_close(*(model.state_dict() for model in models))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_loaders_generator_gives_the_plain_loops_order(persistent):
    def loader():
        given = {"num_workers": 1, "persistent_workers": persistent}
        return DataLoader(range(9), 9, True, generator=torch.Generator().manual_seed(3), **given)

    def step(model, batch):
        seen.append(batch.tolist())
        return model(batch.float()).sum()

    seen, plain = [], loader()
    fit(nn.Linear(9, 1), loader(), step=step, epochs=3)
    assert seen == [batch.tolist() for _ in range(3) for batch in plain]


def test_loaders_that_cannot_be_honoured_are_refused():
    loader = DataLoader(TensorDataset(*DATA), batch_sampler=[[0, 1], [2, 3]])
    with pytest.raises(UserError, match="Leave out `batch_size`"):
        fit(nn.Linear(4, 3), loader, batch_size=8)
    with pytest.raises(UserError, match="a dict of them by name"):
        fit(nn.Linear(4, 3), DATA, val=[loader, loader])


def test_a_finished_run_refuses_another_sampler():
    def run(weights):
        sampler = torch_data.WeightedRandomSampler(weights, 16)
        loader = DataLoader(TensorDataset(*DATA), 8, sampler=sampler)
        return fit(nn.Linear(4, 3), loader, val=DATA, epochs=1, output_dir="run", resume=True)

    assert run(torch.ones(40)) == run(torch.ones(40))
    with pytest.raises(UserError, match="`train` has changed"):
        run(torch.arange(40.0) ** 4)


def test_a_loader_is_scored_on_the_samples_that_it_gives():
    data, model = TensorDataset(*DATA), nn.Linear(4, 3)
    train, val = (
        DataLoader(data, 4, sampler=torch_data.SubsetRandomSampler(rows))
        for rows in (range(30), range(30, 40))
    )
    found = fit(model, train, val=val, epochs=1)["val"]
    assert found["loss"] == pytest.approx(F.cross_entropy(model(INPUTS[30:]), LABELS[30:]).item())
    assert found["num_samples"] == 10 and "num_trained_on" not in found
    assert evaluate(model, DataLoader(data, 16, drop_last=True))["num_samples"] == 32


class Noise(torch_data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.generator.random(1, np.float32)


class NoisyStream(torch_data.IterableDataset):
    def __iter__(self):
        return (torch.rand(1) + number for number in range(self.first, 8, 2))


def seed_worker(number):
    info = torch_data.get_worker_info()
    info.dataset.generator, info.dataset.first = np.random.default_rng(info.seed), number


@pytest.mark.parametrize("dataset", [Noise(), NoisyStream()])
def test_workers_are_initialised_and_draw_their_own_numbers(dataset):
    def step(model, batch):
        seen.extend(batch[:, 0].tolist())
        return model(batch).mean()

    seen = []
    loader = DataLoader(dataset, 2, num_workers=2, worker_init_fn=seed_worker)
    fit(nn.Linear(1, 1), loader, step=step, overrides={"SOLVER.MAX_ITER": 4})
    assert len({round(value % 1, 5) for value in seen}) == 8
    assert isinstance(dataset, Noise) or {int(value) for value in seen} == set(range(8))


def test_a_sampler_is_told_the_epoch():
    class Curriculum(torch_data.Sampler):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter([self.epoch, self.epoch + 10])

    def step(model, batch):
        seen.append(batch.tolist())
        return model(batch.float()).sum()

    seen = []
    fit(nn.Linear(2, 1), DataLoader(range(20), 2, sampler=Curriculum()), step=step, epochs=3)
    assert seen == [[0, 10], [1, 11], [2, 12]]


# Forms of data


class TakesAnything(nn.Linear):
    def forward(self, x, **more):
        return super().forward(x * more["scale"])


@pytest.mark.parametrize(
    ("model", "entries"),
    [
        (nn.Linear(4, 3), {"inputs": INPUTS}),
        (nn.Linear(4, 3), {"input": INPUTS}),
        (TakesAnything(4, 3), {"x": INPUTS, "scale": INPUTS}),
    ],
)
def test_an_entry_that_nothing_uses_is_refused(model, entries):
    with pytest.raises(UserError, match="Nothing uses the batch's 'sample_weight':"):
        fit(model, {**entries, "labels": LABELS, "sample_weight": INPUTS[:, 0]})


def test_a_configs_supervised_task_refuses_it_too(request):
    class Weighted(DefaultTrainer):
        @classmethod
        def build_train_dataset(cls, cfg):
            return [{"inputs": row, "labels": 0, "sample_weight": 2.0} for row in INPUTS]

    MODEL_REGISTRY.register(lambda: nn.Linear(4, 3), name="linear_for_unused_entries")
    request.addfinalizer(lambda: MODEL_REGISTRY.forget(__name__))
    cfg = get_cfg()
    cfg.merge_from_list(["TASK=supervised", "MODEL=linear_for_unused_entries", "OUTPUT_DIR=run"])
    cfg.merge_from_list(["SOLVER.IMS_PER_BATCH=8", "DATALOADER.NUM_WORKERS=0"])
    with pytest.raises(UserError, match="Nothing uses the batch's 'sample_weight':"):
        Weighted(cfg).train()


@pytest.mark.parametrize("data", [{"image": INPUTS, "label": LABELS}, [INPUTS, LABELS]])
def test_a_single_input_needs_no_name_and_a_pair_may_be_a_list(data):
    model = nn.Linear(4, 3)
    assert evaluate(model, data)["loss"] == pytest.approx(
        F.cross_entropy(model(INPUTS), LABELS).item()
    )
    with pytest.raises(UserError, match=r"as in CrossEntropyLoss\(\)"):
        evaluate(model, data, loss=nn.CrossEntropyLoss)


def test_names_of_columns_and_classes_hold_from_call_to_call():
    frame = pandas.DataFrame(INPUTS.numpy(), columns=list("abcd")).astype({"d": int})
    names, model = (
        pandas.Series(np.array(["x", "y", "z"])[LABELS], dtype="category"),
        nn.Linear(4, 3),
    )
    part = frame[LABELS.numpy() > 0][list("dcba")], names[LABELS.numpy() > 0]
    result = fit(model, (frame, names), val=part, lr=0.1)
    logits = model(torch.tensor(frame.to_numpy("float32")))[LABELS > 0].detach()
    expected = sk.accuracy_score(LABELS[LABELS > 0], logits.argmax(1))
    assert result["val"]["accuracy"] == evaluate(model, part)["accuracy"] == expected > 0.6
    torch.testing.assert_close(predict(model, part[0]), logits)
    assert model.classes_ == ["x", "y", "z"]
    with pytest.raises(UserError, match="2 of the model's 3 classes"):
        evaluate(nn.Linear(4, 3), part)
    with pytest.raises(UserError, match=r"columns \['e'\] do not hold numbers"):
        fit(nn.Linear(5, 3), (frame.assign(e="text"), names))


@pytest.mark.parametrize("data", [(INPUTS.double(), LABELS), (INPUTS, LABELS.float())])
def test_data_of_the_wrong_type_is_described(data):
    with pytest.raises(UserError, match=r"fails on the batch \['torch.float\d+ \(2, 4\)'"):
        fit(nn.Linear(4, 3), data)


def test_a_dataset_may_have_text_as_labels():
    model, items = nn.Linear(4, 3), [(x, "xyz"[y]) for x, y in zip(*DATA, strict=True)]
    result = fit(model, items, test=items[::-1], epochs=1)
    assert result["test"]["loss"] == pytest.approx(F.cross_entropy(model(INPUTS), LABELS).item())


def test_a_list_of_datasets_is_refused():
    with pytest.raises(UserError, match="ConcatDataset"):
        fit(nn.Linear(4, 3), [TensorDataset(*DATA)] * 2)


@pytest.mark.parametrize("metric", [sk.cohen_kappa_score, sk.adjusted_rand_score])
def test_a_metric_with_other_names_for_its_arguments_gets_classes(metric):
    model = nn.Linear(4, 3)
    found = evaluate(model, DATA, evaluators=metric)[metric.__name__]
    assert found == pytest.approx(metric(LABELS, model(INPUTS).argmax(1)))


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("as_items", [False, True])
def test_a_nan_in_the_inputs_is_named(as_items, value):
    inputs = INPUTS.clone()
    inputs[7, 1] = value
    data = list(zip(inputs, LABELS, strict=True)) if as_items else (inputs, LABELS)
    with pytest.raises(UserError, match="has a NaN") as caught:
        fit(nn.Linear(4, 3), data)
    assert "BASE_LR" not in str(caught.value)


# Metrics


class OwnLoss(nn.Linear):
    def forward(self, inputs, targets):
        logits = super().forward(inputs)
        return {"loss": self.loss(logits, targets), "logits": logits}


def own(outputs, loss):
    model = OwnLoss(4, outputs)
    model.loss = loss
    return model


def focal(logits, labels):
    losses = F.cross_entropy(logits, labels, reduction="none")
    return (losses * (1 - (-losses).exp()) ** 2).mean()


def spread(embeddings, labels):
    return (F.normalize(embeddings) @ torch.arange(3.0) * (labels + 1)).mean()


@pytest.mark.parametrize(
    ("model", "loss", "targets", "metric"),
    [
        (nn.Linear(4, 1), nn.BCEWithLogitsLoss(), SETS[:, 0].long(), "auroc"),
        (nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), nn.BCELoss(), SETS[:, :1], "auroc"),
        (nn.Linear(4, 2), None, SETS[:, 0].long(), "auroc"),
        (nn.Linear(4, 3), nn.BCEWithLogitsLoss(pos_weight=torch.rand(3)), SETS, "mean_ap"),
        (own(3, F.binary_cross_entropy_with_logits), None, SETS, "mean_ap"),
        (own(3, F.mse_loss), None, SETS, "mse"),
        (own(3, focal), None, LABELS, "accuracy"),
        (nn.Linear(4, 3), focal, LABELS, "accuracy"),
        (nn.Linear(4, 3), spread, LABELS, None),
        (own(3, F.poisson_nll_loss), None, SETS, None),
    ],
)
def test_the_default_metrics_are_those_that_the_loss_settles(model, loss, targets, metric):
    found = evaluate(model, (INPUTS, targets), loss=loss, batch_size=7)
    has_own = isinstance(model, OwnLoss)
    with torch.no_grad():
        outputs = model(INPUTS, targets)["logits"] if has_own else model(INPUTS)
    function = model.loss if has_own else loss or F.cross_entropy
    same = targets.float().view_as(outputs) if targets.numel() == outputs.numel() else targets
    assert found["loss"] == pytest.approx(function(outputs, same).item(), rel=1e-5)
    if metric is None:
        assert found.keys() == {"loss", "num_samples"}
        return
    expected = {
        "auroc": lambda: sk.roc_auc_score(
            targets, outputs.diff() if outputs.shape[1] == 2 else outputs
        ),
        "mean_ap": lambda: sk.average_precision_score(targets, outputs),
        "mse": lambda: sk.mean_squared_error(targets, outputs),
        "accuracy": lambda: sk.accuracy_score(targets, outputs.argmax(1)),
    }
    assert found[metric] == pytest.approx(expected[metric]())


def test_unlabelled_samples_and_tokens_are_not_scored():
    model, labels = nn.Linear(4, 3), LABELS.where(torch.arange(40) % 3 > 0, -100)
    found = fit(model, (INPUTS, labels), val=(INPUTS, labels), epochs=1)["val"]
    kept = labels >= 0
    expected = sk.accuracy_score(labels[kept], model(INPUTS)[kept].argmax(1))
    assert found["accuracy"] == pytest.approx(expected)
    tagger = OwnLoss(4, 3)
    tagger.load_state_dict(model.state_dict())
    tagger.loss = lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten())
    found = evaluate(tagger, (INPUTS.view(8, 5, 4), labels.view(8, 5)))
    assert (found["accuracy"], found["num_tokens"]) == (pytest.approx(expected), 26)


def test_a_function_is_a_metric_and_the_loss_chooses_for_it():
    def margin(outputs, targets):
        return outputs.std()

    model = nn.Linear(4, 3)
    result = fit(model, DATA, val=(INPUTS, (LABELS + 1) % 3), evaluators=[margin], lr=0.1)
    assert result["val"]["margin"] == pytest.approx(model(INPUTS).std().item())
    assert result["val"]["loss"] == np.nanmin(result.history["val/loss"])


@pytest.mark.parametrize("width", [1, 2, 3])
def test_scikit_learns_functions_get_a_classifiers_classes_or_probabilities(width):
    model, labels = nn.Linear(4, width), LABELS.clamp(max=max(width - 1, 1))
    functions = [
        functools.partial(sk.f1_score, average="macro"),
        functools.partial(sk.roc_auc_score, multi_class="ovr"),
        sk.log_loss,
    ]
    loss = nn.BCEWithLogitsLoss() if width == 1 else None
    found = evaluate(model, (INPUTS, labels), loss=loss, evaluators=functions)
    logits = F.pad(model(INPUTS).detach(), (int(width == 1), 0))
    scores = logits.softmax(1) if width == 3 else logits.diff()
    assert found["f1_score"] == pytest.approx(functions[0](labels, logits.argmax(1)))
    assert found["roc_auc_score"] == pytest.approx(functions[1](labels, scores))
    assert found["log_loss"] == pytest.approx(found["loss"])


def test_a_function_gets_a_column_of_outputs_as_a_row_like_its_targets():
    model, targets = nn.Linear(4, 1), INPUTS[:, 0]
    loader = DataLoader(list(zip(INPUTS.split(16), targets.split(16), strict=True)), None)
    found = evaluate(model, loader, evaluators=[F.mse_loss])
    expected = pytest.approx(F.mse_loss(model(INPUTS)[:, 0], targets).item())
    assert found == {"mse_loss": expected, "loss": expected, "num_samples": 40}


def test_a_step_and_a_task_get_a_validation_loss():
    def step(model, batch):
        inputs = batch.requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).tanh().sum(), inputs, create_graph=True)
        return slope.square().mean()

    class Mine(Task):
        def __init__(self):
            super().__init__()
            self.model = nn.Linear(4, 1)

        def loss(self, batch):
            return self.model(batch).square().mean()

    model, task, val = nn.Linear(4, 1), Mine(), INPUTS[:33] * 2
    result = fit(model, INPUTS, val=val, step=step, epochs=2)
    assert result["val"]["loss"] == pytest.approx(step(model, val.clone()).item())
    assert fit(task, INPUTS, val=val, epochs=2)["val"]["loss"] == pytest.approx(
        task.loss(val).item()
    )


def test_an_evaluator_may_allow_classes_that_training_lacks():
    class Labels(GatheringEvaluator):
        def compute(self, outputs, labels):
            return {"largest": labels.max(), "total": labels.sum()}

    train, test = TensorDataset(*DATA), TensorDataset(INPUTS[:3] + 1, torch.tensor([0, 1, 1]))
    train.classes, test.classes = ["a", "b", "c"], ["c", "new"]
    given = {"test": test, "evaluators": [Labels()], "epochs": 1}
    with pytest.raises(UserError, match="lacks: 'new'"):
        fit(nn.Linear(4, 3), train, **given)
    Labels.allows_new_classes = True
    assert fit(nn.Linear(4, 3), train, **given)["test"] == {"largest": 3, "total": 8}


# Results


def test_the_result_has_the_history_and_a_plot(tmp_path):
    result = fit(nn.Linear(4, 3), DATA, val=(INPUTS + 1, LABELS), epochs=3, lr=0.1, batch_size=8)
    history = pandas.DataFrame(result.history).set_index("step")
    assert list(history.index) == [5, 10, 15]
    assert result.best_step == history["val/accuracy"].idxmax()
    assert json.loads((result.output_dir / "results.json").read_text())["val"] == result["val"]
    picture = result.plot(tmp_path / "curves.svg")
    assert picture.tobytes() == Image.open(result.output_dir / "curves.png").tobytes()
    assert ">accuracy<" in (tmp_path / "curves.svg").read_text()
    torch.save(result, "result.pth")
    assert torch.load("result.pth") == result


def test_predict_gives_the_outputs_in_order_and_leaves_no_trace(tmp_path):
    class Two(nn.Bilinear):
        def forward(self, left, right):
            return {
                "score": F.dropout(super().forward(left, right), 0.5, self.training),
                "pair": (left, right),
            }

    model = Two(4, 3, 2)
    expected = model.eval()(INPUTS, SETS)
    shuffled = DataLoader(TensorDataset(INPUTS, SETS), 7, shuffle=True)
    for data in (INPUTS, SETS), ((INPUTS.numpy(), SETS), LABELS), shuffled:
        torch.testing.assert_close(predict(model.train(), data), expected)
    assert model.training and not list(tmp_path.iterdir())


@pytest.mark.parametrize("width", [1, 2, 4])
def test_predict_takes_a_list_of_rows(width):
    model, inputs = nn.Linear(width, 3), INPUTS[:, :width]
    torch.testing.assert_close(predict(model, inputs.tolist()), model(inputs))


@pytest.mark.parametrize("data", [INPUTS[:, :3], INPUTS.double(), INPUTS[:, :2].tolist()])
def test_predict_describes_data_that_the_model_cannot_take(data):
    with pytest.raises(UserError, match=r"fails on the batch 'torch.float\d+ \(40, \d\)'"):
        predict(nn.Linear(4, 3), data)


@pytest.mark.slow
def test_a_notebook_shows_a_live_bar_and_the_plot(tmp_path, monkeypatch):
    from jupyter_client.manager import start_new_kernel

    cell = """
import time, torch
from toolkit.engine import fit
def step(model, batch):
    time.sleep(0.02)
    return model(batch).square().mean()
fit(torch.nn.Linear(4, 1), torch.randn(64, 4), step=step, epochs=4, batch_size=4).plot()
"""
    monkeypatch.setenv("JUPYTER_RUNTIME_DIR", str(tmp_path))
    manager, client = start_new_kernel(startup_timeout=300)
    messages = []
    try:
        client.execute_interactive(cell, output_hook=messages.append, timeout=600)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    by_kind = {}
    for message in messages:
        by_kind.setdefault(message["msg_type"], []).append(message["content"])
    assert "error" not in by_kind, by_kind["error"]
    bars = [each["data"]["text/html"] for each in by_kind["update_display_data"]]
    assert len(set(bars)) > 3 and '<progress value="64" max="64"' in bars[-1]
    assert len(by_kind["display_data"]) == 1 and "image/png" in by_kind["execute_result"][0]["data"]
    printed = "".join(each["text"] for each in by_kind["stream"])
    assert "step 32/64" not in printed and "images" not in printed and "warning" not in printed
