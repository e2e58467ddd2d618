"""Whatever a user brings gets the right result, a refusal, or a warning beside the results."""

import copy
import dataclasses
import logging
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from toolkit.config import CfgNode, get_cfg, load_config
from toolkit.config.plugins import load_plugin, source_digests
from toolkit.data import DATASET_REGISTRY, MapLoader, MixedLoader, PairedLoader
from toolkit.engine import DefaultTrainer, HookBase, Preempted, fit
from toolkit.evaluation import Evaluator, GatheringEvaluator
from toolkit.runs import read_json, read_rows
from toolkit.solver import OptimizerSpec
from toolkit.tasks import TASK_REGISTRY, Phase, SupervisedTask, Task
from toolkit.testing import run_difference
from toolkit.utils import UserError, comm

STEP = {"SOLVER.MAX_ITER": 1, "SOLVER.IMS_PER_BATCH": 8, "SOLVER.OPTIMIZER": "sgd"}
STEP |= {"SOLVER.OPTIMIZER.ARGS.momentum": 0, "SOLVER.BASE_LR": 1, "DATALOADER.NUM_WORKERS": 0}
STEP |= {"DATALOADER.SAMPLER": "sequential", "TENSORBOARD.ENABLED": False}
INPUTS = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([0, -100, -100, -100, 1, 2, 2, -100])


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def warnings(caplog, text):
    return [r for r in caplog.records if r.levelno == logging.WARNING and text in r.getMessage()]


def task_of(**members):
    """A task around one linear layer."""

    def __init__(self):
        Task.__init__(self, get_cfg(), {})
        self.model = nn.Linear(4, 3)

    members.setdefault("loss", lambda self, batch: self.model(batch[0]).square().mean())
    return type("Custom", (Task,), {"__init__": __init__, **members})()


# 1. A setting that nothing reads


@pytest.mark.parametrize(
    "setting", [("TEST.FLIP", True), ("INPUT.AUGMENTATIONS", "[mixup]"), ("EMA.POWER", 0.5)]
)
def test_an_unread_key_is_warned_of_at_the_start_and_the_end(train, caplog, setting):
    train("run", *setting)
    assert len(warnings(caplog, f"Nothing has read {setting[0]}")) == 2


def test_keys_that_are_read_are_not_warned_of_even_after_a_resume(train, caplog):
    train("run", "CHECKPOINT.KEEP_LAST", 2, fault="SIGTERM@5")
    train("run", "CHECKPOINT.KEEP_LAST", 2)
    assert not warnings(caplog, "")


def test_a_plugins_keys_count_as_read_in_a_worker_or_as_keywords(toy_cfg, caplog):
    class Data(torch.utils.data.Dataset):
        classes = "abc"

        def __init__(self, cfg):
            self.cfg = cfg
            dict(**cfg.SPREAD)

        def __len__(self):
            return 12

        def __getitem__(self, index):
            return torch.randn(6) * self.cfg.MINE.IN_WORKER, 0

    DATASET_REGISTRY.register(Data, name="test_reads_late")
    cfg = toy_cfg("run", "DATASETS.TRAIN", "test_reads_late", "DATALOADER.NUM_WORKERS", 1).clone()
    cfg.defrost()
    cfg.MINE, cfg.SPREAD = CfgNode({"IN_WORKER": 1, "NEVER": 1}), CfgNode({"A": 1})
    cfg.merge_from_list(["MINE.IN_WORKER", 2, "MINE.NEVER", 2, "SPREAD.A", 2])
    DefaultTrainer(cfg).train()
    assert "read MINE.NEVER, so" in warnings(caplog, "Nothing has read")[-1].getMessage()


def test_an_unread_key_is_warned_of_in_an_evaluation(train, toy_cfg, caplog):
    train("run")
    DefaultTrainer.test(toy_cfg("run"))
    assert not warnings(caplog, "")
    DefaultTrainer.test(toy_cfg("run", "TEST.FLIP", True))
    assert warnings(caplog, "Nothing has read TEST.FLIP")


def test_val_fraction_does_not_score_augmented_samples(toy_cfg):
    with pytest.raises(UserError, match="would score augmented samples"):
        DefaultTrainer(toy_cfg("run", "DATASETS.VAL_FRACTION", 0.3))


def test_patterns_and_optimizers_that_reach_nothing(caplog):
    def optimizer_specs(self):
        spec = OptimizerSpec(self.model, no_decay=["baias"], lr_multipliers={"haed": 2})
        return {"model": spec, "forgotten": OptimizerSpec(self.model)}

    multipliers = {"SOLVER.LR_MULTIPLIERS": {"*": 1, "bias": 2}}
    fit(task_of(optimizer_specs=optimizer_specs), (INPUTS,), overrides=STEP | multipliers)
    for text in "'baias'", "'haed'", "'bias' has no effect", "steps the optimizer 'forgotten'":
        assert len(warnings(caplog, text)) == 2, text


# 2. A mean over the wrong count


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(),
        nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]), label_smoothing=0.1),
        nn.CrossEntropyLoss(reduction="sum"),
        nn.NLLLoss(),
    ],
)
def test_torchs_losses_give_the_whole_batchs_value_in_chunks(loss):
    model = nn.Linear(4, 3)
    whole = loss(model(INPUTS), LABELS)
    expected = model.weight - torch.autograd.grad(whole, model.weight)[0]
    settings = STEP | {"SOLVER.ACCUMULATION_STEPS": 4, "OUTPUT_DIR": "run"}
    fit(model, (INPUTS, LABELS), loss=loss, overrides=settings)
    torch.testing.assert_close(model.weight, expected)
    assert read_rows(Path("run"))[0]["loss"] == pytest.approx(whole.item())


def test_a_subclass_with_its_own_loss_inherits_no_count(toy_cfg):
    @TASK_REGISTRY.register(name="test_own_loss")
    class OwnLoss(SupervisedTask):
        def loss(self, batch):
            return F.smooth_l1_loss(self.model(batch[0]), batch[1])

    inputs, targets = torch.randn(2, 12, 6)
    DATASET_REGISTRY.register(lambda: TensorDataset(inputs, targets), name="test_numbers")
    opts = ["TASK", "test_own_loss", "DATASETS", "{TRAIN: test_numbers, TEST: test_numbers}"]
    opts += ["MODEL.ARGS", "{num_classes: 6, noisy: false}", "TEST.EVALUATORS", "[]", "HOOKS", "[]"]
    trainers = [
        DefaultTrainer(
            toy_cfg(f"in{n}", *opts, "EMA.ENABLED", False, "SOLVER.ACCUMULATION_STEPS", n)
        )
        for n in (1, 3)
    ]
    for trainer in trainers:
        loss = trainer.train()["test_numbers"]["loss"]
        assert loss == pytest.approx(F.smooth_l1_loss(trainers[0].model(inputs), targets).item())


def test_each_term_has_a_count_of_its_own(tmp_path):
    def loss(self, batch):
        outputs, kept = self.model(batch[0]), batch[1] >= 0
        labelled = F.cross_entropy(outputs, batch[1], reduction="sum") / kept.sum().clamp(min=1)
        return {"labelled": labelled, "all": outputs.square().mean()}

    def phases(self):
        return [Phase("train", self.loss, count=lambda batch: {"labelled": (batch[1] >= 0).sum()})]

    task = task_of(loss=loss, phases=phases)
    terms = task.loss((INPUTS, LABELS))
    expected = task.model.weight - torch.autograd.grad(sum(terms.values()), task.model.weight)[0]
    fit(
        task,
        (INPUTS, LABELS),
        overrides=STEP | {"SOLVER.ACCUMULATION_STEPS": 4, "OUTPUT_DIR": "run"},
    )
    torch.testing.assert_close(task.model.weight, expected)
    (row,) = read_rows(tmp_path / "run")
    assert row["loss"] == pytest.approx(sum(terms.values()).item())
    assert row["loss/labelled"] == pytest.approx(terms["labelled"].item())


@pytest.mark.parametrize("is_part", [True, False])
def test_a_total_beside_its_terms_counts_once(caplog, is_part):
    def loss(self, batch):
        fit_term, extra = self.model(batch[0]).square().mean(), self.model.weight.square().sum()
        return {"loss": fit_term + extra if is_part else fit_term, "extra": extra, "seen": batch[0]}

    task = task_of(loss=loss)
    expected = (
        task.model.weight - torch.autograd.grad(task.loss([INPUTS])["loss"], task.model.weight)[0]
    )
    fit(task, (INPUTS,), overrides=STEP)
    torch.testing.assert_close(task.model.weight, expected)
    assert bool(warnings(caplog, "extra is no part of it")) != is_part


@pytest.mark.parametrize(
    "members",
    [
        {"phases": lambda self: [Phase("train", self.loss, splittable=False)]},
        {"loss": lambda self, batch: comm.all_gather_with_grad(self.model(batch[0])).std()},
    ],
)
def test_a_loss_over_the_whole_batch_is_not_split(members):
    with pytest.raises(UserError, match=r"SOLVER\.ACCUMULATION_STEPS"):
        fit(task_of(**members), (INPUTS,), overrides=STEP | {"SOLVER.ACCUMULATION_STEPS": 2})


# 3. The wrong weights or score


def evaluator_of(
    name, value=lambda outputs, targets: F.cross_entropy(outputs, targets).exp().item()
):
    return type("Mine", (GatheringEvaluator,), {"compute": lambda self, *c: {name: value(*c)}})()


@pytest.mark.parametrize(
    ("name", "choose"), [("perplexity", min), ("val_ppl", min), ("l1", min), ("dice", max)]
)
def test_a_whole_known_name_gives_the_direction(tmp_path, name, choose):
    data, settings = (INPUTS, LABELS.clamp(min=0)), {"OUTPUT_DIR": "run"}
    fit(nn.Linear(4, 3), data, val=data, evaluators=[evaluator_of(name)], overrides=settings)
    values = [row[f"val/{name}"] for row in read_rows(tmp_path / "run")]
    assert read_json(tmp_path / "run/results.json")["val"][name] == choose(values)


def test_two_evaluators_keep_a_metric_of_one_name():
    evaluators = [evaluator_of("accuracy", lambda *_, value=value: value) for value in (0.1, 0.2)]
    data = INPUTS, LABELS.clamp(min=0)
    results = fit(nn.Linear(4, 3), data, test=data, evaluators=evaluators, overrides=STEP)["test"]
    assert (results["accuracy"], results["accuracy_2"]) == (0.1, 0.2)


def test_classes_are_matched_by_name():
    inputs = torch.randn(640, 4)
    train, test = (TensorDataset(inputs, (sign * inputs[:, 0] > 0).long()) for sign in (1, -1))
    train.classes, test.classes = ["left", "right"], ["right", "left"]
    results = fit(nn.Linear(4, 2), train, test=test, overrides={"SOLVER.BASE_LR": 0.1})
    assert results["test"]["accuracy"] > 0.95
    test.classes = ["right", "up"]
    with pytest.raises(UserError, match="training data lacks: 'up'"):
        fit(nn.Linear(4, 2), train, test=test)


def test_ragged_outputs_are_evaluated():
    class Elementwise(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs[..., None])[..., 0]

    items = [(torch.arange(1.0, n), torch.zeros(n - 1)) for n in (2, 3, 5)]
    settings = {"SOLVER.IMS_PER_BATCH": 1, "SOLVER.MAX_ITER": 1}
    torchmetric = {"NAME": "torchmetrics", "ARGS": {"metric": "MeanAbsoluteError"}}
    model, evaluators = Elementwise(1, 1), ["regression", torchmetric]
    loader = torch.utils.data.DataLoader(items, 1)
    results = fit(model, loader, test=items, evaluators=evaluators, overrides=settings)["test"]
    errors = model(torch.cat([inputs for inputs, _ in items]))
    mae = pytest.approx(errors.abs().mean().item())
    assert (results["mae"], results["meanabsoluteerror"]) == (mae, mae)
    assert results["loss"] == pytest.approx(errors.square().mean().item())


# 4. A mode that the author did not choose


@TASK_REGISTRY.register(name="test_modes")
class Modes(Task):
    def __init__(self, cfg, info):
        super().__init__(cfg, info)

        def block():
            return nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout())

        frozen, pretrained, held = block().requires_grad_(False).eval(), block().eval(), block()
        held[1].eval()
        self.model = nn.Sequential(frozen, pretrained, held)
        self.momentum = copy.deepcopy(pretrained).train().requires_grad_(False)
        self.teacher = block().requires_grad_(False)
        self.seen = set()

    def loss(self, batch):
        blocks = *self.model, self.momentum, self.teacher
        self.seen.add(tuple((block[1].training, block[2].training) for block in blocks))
        return (self.model(batch[0]) - self.momentum(batch[0])).square().mean()


def test_modes_are_the_authors_also_after_a_resume(toy_cfg, monkeypatch, caplog):
    expected = {((False, False), (True, True), (False, True), (True, True), (False, False))}
    cfg = toy_cfg("run", "TASK", "test_modes", "DATASETS.TEST", "[]")
    monkeypatch.setenv("TOY_FAULT", "SIGTERM@5")
    with pytest.raises(Preempted):
        (first := DefaultTrainer(cfg)).train()
    (second := DefaultTrainer(cfg, resume=True)).train()
    assert first.task.seen == second.task.seen == expected
    assert warnings(caplog, "teacher is frozen, so it runs in eval mode")


# 6. Shared or stale state


class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.tensor([index, *torch.rand(5)])


@TASK_REGISTRY.register(name="test_two_loaders")
class TwoLoaders(Task):
    def __init__(self, cfg, info, mixed: bool = False):
        super().__init__(cfg, info)
        self.model, self.mixed, self.batches = nn.Linear(6, 1), mixed, []

    def build_train_loader(self, dataset, plan):
        smaller = dataclasses.replace(plan, batch_size=6)
        loaders = {
            name: MapLoader(Numbers(), each)
            for name, each in zip("abc", (plan, plan, smaller), strict=True)
        }
        return (
            MixedLoader(loaders, {"a": 8, "b": 1, "c": 1}) if self.mixed else PairedLoader(loaders)
        )

    def loss(self, batch):
        self.batches.append(batch)
        parts = [batch[1]] if self.mixed else list(batch.values())
        return self.model(torch.cat(parts)).square().mean()


@pytest.mark.parametrize("mixed", [False, True])
def test_several_loaders_draw_apart_and_resume(train, toy_cfg, mixed):
    opts = ["TASK", "test_two_loaders", "TASK.ARGS.mixed", mixed, "DATASETS.TEST", "[]"]
    opts += ["SOLVER.MAX_ITER", 60]
    (whole := DefaultTrainer(toy_cfg("whole", *opts))).train()
    if mixed:
        assert 40 < [name for name, _ in whole.task.batches].count("a") < 58
    else:
        a, b, c = whole.task.batches[0].values()
        assert len(c) == 6 and not torch.equal(a[:, 0], b[:, 0]) and (a[:, 1:] != b[:, 1:]).all()
    train("broken", *opts, fault="SIGTERM@32")
    assert run_difference(whole.output_dir, train("broken", *opts)) is None


@pytest.mark.parametrize(
    ("order", "steps"),
    [
        (list(range(8)) * 3, [list(range(8))] * 3),
        ([[0, 1, 2], [3, 4, 5, 6, 7], [1, 0]], [[0, 1, 2], [3, 4, 5, 6, 7], [1, 0]]),
    ],
)
def test_a_sampler_sets_the_epochs_length_or_gives_batches(order, steps):
    def build_train_loader(self, dataset, plan):
        return MapLoader(dataset, plan, lambda generator: order)

    class Record(HookBase):
        def before_step(self):
            seen.append(torch.cat([chunk.batch[1] for chunk in self.trainer.chunks]).tolist())

    seen, settings = (
        [],
        {"SOLVER.IMS_PER_BATCH": 8, "SOLVER.ACCUMULATION_STEPS": 2, "SOLVER.MAX_EPOCHS": 2},
    )
    task = task_of(build_train_loader=build_train_loader)
    fit(task, (INPUTS, torch.arange(8)), hooks=[Record()], overrides=settings)
    assert seen == steps * 2


def test_fine_tuning_keeps_the_checkpoints_normalisation(tmp_path):
    short = ["SOLVER.MAX_ITER", 1, "DATASETS.TEST", "[]"]
    first = ["INPUT.MEAN", 0.1, "INPUT.STD", 0.7, "OUTPUT_DIR", "first"]
    DefaultTrainer(load_config("quickstart", [*short, *first])).train()
    weights = ["MODEL.WEIGHTS", "first/model_final.pth", "OUTPUT_DIR", "second"]
    spec = DefaultTrainer(load_config("quickstart", [*short, *weights])).task.spec
    assert (spec.mean, spec.std) == ((0.1,), (0.7,))
    spec = DefaultTrainer(load_config("quickstart", [*short, *weights, "INPUT.STD", 0.2])).task.spec
    assert (spec.mean, spec.std) == ((0.1,), (0.2,))


def test_an_edited_plugin_runs_its_new_code(toy_cfg, tmp_path):
    source = """
from toolkit.modeling import LOSS_REGISTRY
from edited_helper import FACTOR
LOSS_REGISTRY.register(lambda outputs, targets: outputs.sum() * 0 + FACTOR * {}, name="edited")
"""
    digests = []
    for name, own, helper in ("a", 1, 1), ("b", 2, 1), ("c", 2, 3):
        (tmp_path / "edited.py").write_text(source.format(own))
        (tmp_path / "edited_helper.py").write_text(f"FACTOR = {helper}")
        cfg = toy_cfg(name, "PLUGINS", "edited.py", "LOSS", "edited", "SOLVER.MAX_ITER", 1)
        DefaultTrainer(cfg).train()
        assert read_rows(tmp_path / name)[0]["loss"] == own * helper
        digests.append(source_digests([load_plugin("edited.py")]))
    assert digests[0] != digests[1] != digests[2]


def test_code_that_is_edited_after_the_config_was_loaded_is_warned_of(toy_cfg, tmp_path, caplog):
    (tmp_path / "stale.py").write_text("VALUE = 1")
    cfg = toy_cfg("run", "PLUGINS", "stale.py", "SOLVER.MAX_ITER", 1)
    running = source_digests([load_plugin("stale.py")])["stale.py"]
    (tmp_path / "stale.py").write_text("VALUE = 2")
    DefaultTrainer(cfg).train()
    assert running in (tmp_path / "run/env.yaml").read_text()
    assert warnings(caplog, "stale.py was edited")


# 7. A late or bare crash


def test_an_evaluator_that_cannot_take_a_batch_fails_before_the_first_step():
    class Misfit(Evaluator):
        def process(self, inputs, outputs):
            outputs.view(7, 7)

    model, data = nn.Linear(4, 3), (INPUTS, LABELS.clamp(min=0))
    before = model.weight.clone()
    with pytest.raises(RuntimeError, match="Misfit failed on an evaluation batch"):
        fit(model, data, test=data, evaluators=[Misfit()])
    assert torch.equal(model.weight, before)


def test_a_metric_that_needs_more_samples_is_no_misfit():
    fifth = evaluator_of("accuracy", lambda outputs, targets: targets[5].item())
    data, settings = (INPUTS, LABELS.clamp(min=0)), STEP | {"TEST.IMS_PER_BATCH": 2}
    assert (
        fit(nn.Linear(4, 3), data, test=data, evaluators=[fifth], overrides=settings)["test"][
            "accuracy"
        ]
        == 2
    )


def test_a_chunk_of_one_sample_names_the_key(train):
    with pytest.raises(UserError, match=r"SOLVER\.ACCUMULATION_STEPS 12"):
        train("run", "SOLVER.ACCUMULATION_STEPS", 12)


# The rules of a stored run
