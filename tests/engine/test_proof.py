"""A gallery of awkward models. Each trains as a plain loop in float64 does, or is refused."""

import collections
import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from toolkit.checkpoint import read_checkpoint
from toolkit.engine import HookBase, fit
from toolkit.engine.precision import sync_batch_norms
from toolkit.engine.step import proof
from toolkit.modeling.cpu_kernels import library, substitution
from toolkit.tasks import Phase, Shortcut, Task
from toolkit.utils import UserError

STEPS = {"SOLVER.MAX_ITER": 2, "SOLVER.IMS_PER_BATCH": 8, "SOLVER.OPTIMIZER": "sgd"}
STEPS |= {"SOLVER.OPTIMIZER.ARGS.momentum": 0, "SOLVER.BASE_LR": 0.1, "SOLVER.WEIGHT_DECAY": 0}
STEPS |= {"SOLVER.SCHEDULER": "constant", "DATALOADER.SAMPLER": "sequential", "SEED": 0}
STEPS |= {"TENSORBOARD.ENABLED": False, "OUTPUT_DIR": "run", "DATALOADER.NUM_WORKERS": 0}
IN_CHUNKS = STEPS | {"SOLVER.ACCUMULATION_STEPS": 4}
GENERATOR = torch.Generator().manual_seed(0)
IMAGES = torch.randn(16, 16, 16, 16, generator=GENERATOR)
IMAGES[:, :, 3:11, 2:12] = 0  # a hole
LABELS = torch.randint(3, (16,), generator=GENERATOR)
LAYOUT, KERNELS = "channels-last", "CPU kernels"
BOTH = {LAYOUT} if library.obstacle() else {LAYOUT, KERNELS}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(substitution, "_MIN_VALUES", 1)
    torch.manual_seed(0)


def verdicts(folder="run"):
    return read_checkpoint(f"{folder}/model_final.pth")["trainer"]["shortcuts"]


def in_use(folder="run"):
    return {name for name, verdict in verdicts(folder).items() if verdict == proof.CHECKED}


class Net(nn.Module):
    """A small convolutional network, with `middle(self, y, x)` applied to its first activations."""

    def __init__(self, middle):
        super().__init__()
        self.first, self.second = (nn.Conv2d(16, 16, 3, padding=1, bias=False) for _ in range(2))
        self.norm, self.head, self.middle = nn.BatchNorm2d(16), nn.Linear(16, 3), middle
        self.shortcut = nn.Parameter(torch.randn(16, 8, 1, 1) / 3)

    def forward(self, x):
        y = self.middle(self, self.first(x), x)
        return self.head(self.norm(self.second(y)).tanh().mean((2, 3)))


def ordinary(net, y, x):
    return F.max_pool2d(F.relu(net.norm(y)), 2)


def partial_convolution(net, y, x):
    seen = F.conv2d((x != 0).to(x.dtype), torch.ones_like(net.first.weight), padding=1)
    return (y * 144 / (seen + 1e-8)).masked_fill(seen == 0, 0)


def weighted_l1(net, y, x):
    return y.tanh() * F.l1_loss(y, x, weight=(x != 0).to(x.dtype) * 9)


def looks_for_zeros(net, y, x):
    return y.tanh() + (y == 0)


def winners_take_all(net, y, x):
    keep = torch.zeros_like(y)
    keep.flatten(1).scatter_(1, y.flatten(1).topk(500).indices, 1.0)
    return y * keep


def calls_view(net, y, x):
    return y.view(len(y), -1).tanh().view(y.shape)


def narrow_shortcut(net, y, x):
    return F.conv2d(y[:, :8].tanh(), net.shortcut, stride=2)


def changes_data(net, y, x):
    y = net.norm(y)
    y.data.neg_()
    return y.relu()


def recomputes(net, y, x):
    return checkpoint(torch.tanh, y, use_reentrant=True)


def takes_a_derivative(net, y, x):
    if not y.requires_grad:
        return y
    return y + torch.autograd.grad(net.second(y).tanh().sum(), y, create_graph=True)[0]


def clamps_its_weights(net, y, x):
    if net.training:
        net.second.weight.data.mul_(0.9)
    return y.tanh()


def writes_harmlessly(net, y, x):
    return y.flatten(1).tanh_().view(y.shape).contiguous(memory_format=torch.channels_last)


def counts_its_calls(net, y, x):
    net.calls = getattr(net, "calls", 0) + net.training
    return y.tanh() * (1 + net.calls)


GALLERY = {
    ordinary: BOTH,
    partial_convolution: BOTH,
    weighted_l1: BOTH,
    looks_for_zeros: {LAYOUT},
    winners_take_all: set(),
    calls_view: set(),
    narrow_shortcut: set(),
    changes_data: BOTH,
    recomputes: BOTH,
    takes_a_derivative: BOTH,
    clamps_its_weights: BOTH,
    counts_its_calls: BOTH,
    writes_harmlessly: BOTH,
}


@pytest.mark.parametrize("middle", GALLERY, ids=lambda middle: middle.__name__)
def test_an_awkward_model_trains_as_in_a_plain_loop(middle, caplog):
    model = Net(middle)
    plain, start = copy.deepcopy(model).double(), copy.deepcopy(model.state_dict())
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for images, labels in zip(IMAGES.double().split(8), LABELS.split(8), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(plain(images), labels).backward()
        optimizer.step()
    with caplog.at_level(logging.INFO):
        fit(model, (IMAGES, LABELS), overrides=STEPS)
    for name, expected in plain.state_dict().items():
        error = (model.state_dict()[name] - expected).double().norm()
        assert error <= 2e-3 * (expected - start[name]).double().norm(), name
    assert in_use() == GALLERY[middle]
    assert ("Not using" in caplog.text) == (GALLERY[middle] != BOTH or bool(library.obstacle()))
    assert all(f"{name} ({proof.CHECKED})" in caplog.text for name in in_use())
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("middle", "key", "reason"),
    [
        (winners_take_all, "CHANNELS_LAST", "differs by"),
        (narrow_shortcut, "CHANNELS_LAST", "can crash"),
        (calls_view, "CHANNELS_LAST", "reshape"),
        (looks_for_zeros, "CPU_KERNELS", "differs by|but"),
    ],
)
def test_a_shortcut_that_the_user_asks_for_is_refused(middle, key, reason):
    model = Net(middle)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(UserError, match=f"({reason}).*Set MODEL.{key} to auto or false"):
        fit(model, (IMAGES, LABELS), overrides=STEPS | {f"MODEL.{key}": True})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "reshaped",
    [lambda y: y.flatten(1), lambda y: y.reshape(len(y), -1), torch.Tensor.contiguous],
    ids=["flatten", "reshape", "contiguous"],
)
def test_a_write_that_the_layout_would_lose_later_stops_the_run(reshaped):
    def writes_later(net, y, x):
        y = net.norm(y)
        net.calls += net.training
        if net.calls > 1:
            reshaped(y)[:, ::2] = 0
        return y.tanh()

    def train(folder, layout):
        torch.manual_seed(0)
        model = Net(writes_later)
        model.register_buffer("calls", torch.tensor(0))
        settings = {"OUTPUT_DIR": folder, "MODEL.CHANNELS_LAST": layout}
        settings["SOLVER.CHECKPOINT_PERIOD"] = 1
        fit(model, (IMAGES, LABELS), overrides=STEPS | settings, resume=True)
        return model.state_dict()

    for _ in "new", "resumed":
        with pytest.raises(UserError, match=r"write in place .* MODEL.CHANNELS_LAST false"):
            train("run", "auto")
    torch.testing.assert_close(train("run", False), train("plain", False), rtol=1e-4, atol=1e-5)


class Noisy(Net):
    """Sound, although it draws random numbers, keeps state and uses the batch's statistics."""

    def __init__(self):
        super().__init__(Noisy.noise)
        self.attention = nn.TransformerEncoderLayer(16, 2, 8, dropout=0.3, batch_first=True)
        self.untracked = nn.BatchNorm2d(16, track_running_stats=False)
        self.history, self.generator = collections.deque(maxlen=3), torch.Generator()

    def noise(self, y, x):
        y = F.dropout2d(F.dropout(self.untracked(y), 0.5, self.training), 0.2, self.training)
        y = y + self.attention(y.mean(3).mT).mT[..., None]
        if self.training and self.history is not None:
            self.history.append(y.detach().mean())
            y = (
                y
                + torch.randn_like(y) * sum(self.history)
                + torch.rand((), generator=self.generator)
            )
        return y


@pytest.mark.parametrize("is_random", [True, False])
def test_the_proof_raises_no_false_alarm_and_leaves_no_trace(monkeypatch, is_random):
    def train(folder):
        torch.manual_seed(0)
        model = Noisy()
        model.history = model.history if is_random else None
        fit(model, (IMAGES, LABELS), overrides=IN_CHUNKS | {"OUTPUT_DIR": folder})
        return model.state_dict()

    proven = train("run")
    (split,) = set(verdicts()) - {LAYOUT, KERNELS}
    assert in_use() == BOTH | (set() if is_random else {split})
    monkeypatch.setattr(proof.Proof, "_try", lambda *_: (proof.CHECKED, None))
    monkeypatch.setattr(proof.Proof, "check_split", lambda *_: proof.CHECKED)
    torch.testing.assert_close(proven, train("unproven"), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(6))
def test_a_gradient_that_is_all_rounding_raises_no_alarm(seed):
    """The gradient of a bias before a norm is zero, and what is computed depends on the layout."""
    torch.manual_seed(seed)
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3))
    data = torch.randn(8, 3, 128, 128), LABELS[:8]
    fit(model, data, overrides=STEPS | {"SOLVER.MAX_ITER": 1})
    assert in_use() == BOTH


@pytest.mark.slow
def test_a_part_that_the_user_has_compiled_can_follow_a_kernel():
    squash = torch.compile(lambda y: y.relu().sin(), backend="aot_eager")
    model = Net(lambda net, y, x: squash(net.norm(y)))
    plain = copy.deepcopy(model)
    fit(model, (IMAGES, LABELS), overrides=STEPS)
    off = {"MODEL.CPU_KERNELS": False, "MODEL.CHANNELS_LAST": False, "OUTPUT_DIR": "plain"}
    fit(plain, (IMAGES, LABELS), overrides=STEPS | off)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-5)
    assert in_use() == BOTH


class Stopping(HookBase):
    def after_step(self):
        if self.trainer.iter == 1:
            raise KeyboardInterrupt


def test_a_resume_repeats_the_choice_without_a_trial(monkeypatch):
    settings = STEPS | {"SOLVER.MAX_ITER": 3, "SOLVER.CHECKPOINT_PERIOD": 1}

    def train(folder, *hooks):
        torch.manual_seed(0)
        model, overrides = Net(looks_for_zeros), settings | {"OUTPUT_DIR": folder}
        fit(model, (IMAGES, LABELS), overrides=overrides, hooks=list(hooks), resume=True)
        return model.state_dict()

    unbroken = train("unbroken")
    with pytest.raises(KeyboardInterrupt):
        train("run", Stopping())
    monkeypatch.delattr(proof.Proof, "_try")
    torch.testing.assert_close(train("run"), unbroken, rtol=0, atol=0)
    assert in_use() == {LAYOUT}


class Custom(Task):
    def __init__(self, loss, **declared):
        super().__init__()
        self.model, self.function, self.declared = nn.Linear(16, 3), loss, declared

    def loss(self, batch):
        SIZES.append(len(batch[0]))
        return self.function(self.model(batch[0]), batch[1])

    def phases(self):
        return [Phase("train", self.loss, **self.declared)]


SIZES = []
# Only the later chunks have ignored labels.
POINTS = IMAGES[:8, :, 0, 0], torch.tensor([0, 1, 2, 1, -100, 2, 0, -100])


@pytest.mark.parametrize(
    ("loss", "declared"),
    [
        (F.cross_entropy, {"count": lambda batch: (batch[1] >= 0).sum()}),
        (lambda o, t: o.square().sum(), {"reduction": "sum"}),
        (lambda o, t: o.softmax(0).square().mean(), None),
    ],
)
def test_a_split_that_changes_the_step_is_refused_until_the_loss_is_declared(loss, declared):
    with pytest.raises(UserError, match=r"ACCUMULATION_STEPS, .* differs by .*CHECK_SPLIT false"):
        fit(Custom(loss), POINTS, overrides=IN_CHUNKS)
    settings = IN_CHUNKS | {"SOLVER.CHECK_SPLIT": bool(declared)}
    fit(Custom(loss, **declared or {}), POINTS, overrides=settings)
    assert len(in_use()) == bool(declared)


def test_a_batch_that_is_too_large_is_never_taken_whole(monkeypatch):
    monkeypatch.setattr(proof, "_MAX_ACTIVATIONS", 1)
    settings = STEPS | {"SOLVER.ACCUMULATION_STEPS": 2}
    SIZES.clear()
    fit(Custom(lambda o, t: o.square().mean()), POINTS, overrides=settings)
    assert max(SIZES) == 4 and len(in_use()) == 1
    with pytest.raises(UserError, match="differs by"):
        fit(Custom(lambda o, t: o.square().sum()), POINTS, overrides=settings | {"OUTPUT_DIR": "b"})


@pytest.mark.parametrize("factor", [1.0, 1.1])
def test_a_task_can_put_a_shortcut_of_its_own_through_the_proof(factor):
    class Faster(Shortcut):
        name = "my product"

        def switch(self, on):
            task.function = lambda o, t: (o * o * factor if on else o.square()).mean()

    task = Custom(None)
    task.shortcuts = lambda: [Faster()]
    fit(task, POINTS, overrides=STEPS)
    assert in_use() == ({"my product"} if factor == 1 else set())
    assert task.function(torch.ones(1), None) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_updates_move_the_weights_of_a_16_bit_model(dtype):
    model = nn.Sequential(nn.Linear(16, 16).requires_grad_(False), nn.Linear(16, 3)).to(dtype)
    plain, inputs = copy.deepcopy(model).float(), POINTS[0].to(dtype)
    F.mse_loss(plain(inputs.float()), inputs[:, :3].float()).backward()
    torch.optim.SGD(plain.parameters(), 5e-5).step()
    settings = STEPS | {"SOLVER.BASE_LR": 5e-5, "SOLVER.MAX_ITER": 1}
    fit(model, (inputs, inputs[:, :3]), loss=nn.MSELoss(), overrides=settings)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-8)


@pytest.mark.parametrize("training", [True, False])
def test_synced_norms_keep_what_a_subclass_adds(training, monkeypatch):
    timm = pytest.importorskip("timm")
    norms = timm.layers.BatchNormAct2d(16), nn.BatchNorm2d(16), timm.layers.BatchNormAct2d(16)
    model = nn.Sequential(*norms).train(training)
    plain, synced, forward = copy.deepcopy(model), [], nn.SyncBatchNorm.forward
    monkeypatch.setattr(nn.SyncBatchNorm, "forward", lambda *a: synced.append(1) or forward(*a))
    sync_batch_norms(model)
    for each in model, plain:
        each(IMAGES).sin().sum().backward()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad)
    assert len(synced) == (3 if training else 1)
    torch.testing.assert_close(model(IMAGES), plain(IMAGES))
