"""The CPU kernels, against torch's own functions in float64."""

import contextlib
import copy
import functools
import itertools
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from toolkit.engine import HookBase, fit, load_task
from toolkit.modeling import MODEL_REGISTRY
from toolkit.modeling.cpu_kernels import library, operators, substitution
from toolkit.modeling.cpu_kernels.substitution import cpu_kernels
from toolkit.utils import UserError, torch_compat

pytestmark = pytest.mark.skipif(bool(library.obstacle()), reason=str(library.obstacle()))


@pytest.fixture
def kernels_run(monkeypatch, tmp_path):
    """The names of the kernels that have run. They are made to take small inputs too."""
    names = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(substitution, "_MIN_VALUES", 1)
    monkeypatch.setattr(operators, "call", lambda *a: (names.append(a[0]), library.call(*a)))
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield names
    torch.set_num_threads(threads)


def images(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype, memory_format=torch.channels_last)


def outcome(module, x, context, function=None):
    """The output, every gradient and every buffer, from copies of the arguments."""
    module, x = copy.deepcopy(module), x.clone().requires_grad_()
    with context:
        y = function(module, x) if function else module(x)
    pattern = torch.arange(y.numel()).mul(0.37).sin().bfloat16().view(y.shape)
    y.backward(pattern.to(y.dtype))
    gradients = [p.grad for p in module.parameters() if p.grad is not None]
    return [y.detach(), x.grad, *gradients, *module.buffers()]


def assert_like_float64(module, x, function=None, tolerance=5e-6):
    ours = outcome(module, x, cpu_kernels(), function)
    exact = outcome(copy.deepcopy(module).double(), x.double(), contextlib.nullcontext(), function)
    for found, wanted in zip(ours, exact, strict=True):
        assert (found - wanted).double().norm() <= tolerance * wanted.double().norm()


def norm(channels, **options):
    layer = nn.BatchNorm2d(channels, **options)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("count", "inputs", "outputs", "height", "width"),
    [
        (3, 16, 16, 28, 28),
        (9, 48, 32, 7, 13),
        (37, 32, 80, 6, 9),
        (1, 16, 32, 130, 67),
        # Wide layers multiply several blocks of tiles at a time, and their last pass is shorter.
        (83, 256, 240, 7, 7),
        (71, 48, 176, 15, 15),
        (48, 512, 496, 7, 7),
    ],
)
def test_convolutions(kernels_run, threads, count, inputs, outputs, height, width):
    torch.set_num_threads(threads)
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=count > 1)
    x = images(count, inputs, height, width)
    assert_like_float64(layer, x)
    assert kernels_run == ["convolve", "convolve_backward"]


def test_convolutions_that_need_only_one_of_their_gradients(kernels_run):
    layer, x = nn.Conv2d(32, 48, 3, padding=1), images(9, 32, 7, 13)
    assert_like_float64(layer, x, lambda layer, x: layer(x.detach()) + x[:, :1])
    assert_like_float64(layer.requires_grad_(False), x)
    assert kernels_run == ["convolve", "convolve_backward", "convolve", "convolve"]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("inputs", "outputs", "bias"), [(1, 16, True), (3, 48, False)])
def test_convolutions_of_grey_and_colour_images(kernels_run, threads, inputs, outputs, bias):
    torch.set_num_threads(threads)
    layer, x = nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias), images(5, inputs, 9, 14)
    assert_like_float64(layer, x, lambda layer, x: layer(x.detach()) + x[:, :1])
    assert kernels_run == ["first_convolve", "first_filter_gradient"]
    with cpu_kernels():
        assert layer(torch.zeros(x.shape)).is_contiguous()  # The usual layout stays as it is.


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(("shape", "outputs"), [((33, 32, 13, 17), 48), ((83, 144, 7, 7), 256)])
def test_convolutions_in_bfloat16_without_amx(kernels_run, monkeypatch, threads, shape, outputs):
    library.load()  # The library is built for the real processor.
    monkeypatch.setattr(library, "has_amx", lambda: False)
    torch.set_num_threads(threads)
    layer, x = nn.Conv2d(shape[1], outputs, 3, padding=1), images(*shape, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        ours = outcome(layer, x, cpu_kernels())
    exact = outcome(layer.bfloat16().double(), x.double(), contextlib.nullcontext())
    assert [value.dtype for value in ours] == [torch.bfloat16] * 2 + [torch.float32] * 2
    for found, wanted in zip(ours[:2], exact[:2], strict=True):
        # Only a value that lies almost halfway between two bfloat16 numbers may round differently.
        assert (found == wanted.bfloat16()).double().mean() > 0.99
        assert (found - wanted).norm() <= 2e-3 * wanted.norm()
    for found, wanted in zip(ours[2:], exact[2:], strict=True):
        assert (found - wanted).norm() <= 1e-5 * wanted.norm()
    assert kernels_run == ["convolve", "convolve_backward"]


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("amx_bf16"), reason="needs AMX")
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(33, 32, 13, 17), (80, 16, 3, 3), (1, 16, 2, 700)])
def test_convolutions_in_bfloat16(kernels_run, threads, shape):
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not torch_compat.enable_amx():
        pytest.skip("AMX is switched off")
    torch.set_num_threads(threads)
    layer = nn.Conv2d(shape[1], 48, 3, padding=1).bfloat16().float()
    x = images(*shape, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        ours = outcome(layer, x, cpu_kernels())
    exact = outcome(layer.double(), x.double(), contextlib.nullcontext())
    # The output and the input's gradient are rounded to bfloat16. The other gradients are not.
    for found, wanted, tolerance in zip(ours, exact, [4e-3, 4e-3, 1e-5, 1e-5], strict=True):
        assert (found - wanted).norm() <= tolerance * wanted.norm()
    assert kernels_run == ["amx_filter_gradient"]


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2},
        {"padding": 0},
        {"padding": (1, 0)},
        {"padding": "same", "dilation": 2},
        {"groups": 2},
        {"padding_mode": "reflect"},
        {"kernel_size": (3, 1)},
        {"out_channels": 24},
    ],
)
def test_other_convolutions_are_left_to_torch(kernels_run, options):
    usual = {"in_channels": 32, "out_channels": 32, "kernel_size": 3, "padding": 1}
    assert_like_float64(nn.Conv2d(**usual | options), images(4, 32, 12, 12))
    assert not kernels_run


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(3, 16, 8, 8), (5, 48, 7, 9), (1, 32, 3, 2)])
def test_max_pooling_is_exact_with_ties_and_nans(kernels_run, dtype, shape):
    torch.set_num_threads(3)
    x = images(*shape, dtype=dtype).round()
    x[0, 1, :2, :2], x[0, 2, 0, 1], x[0, 3, :2, :2] = torch.nan, torch.nan, -torch.inf
    ours, theirs = (
        outcome(nn.MaxPool2d(2), x, context)
        for context in (cpu_kernels(), contextlib.nullcontext())
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    assert kernels_run == ["max_pool_forward", "max_pool_backward"]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("shape", [(9, 16, 31, 31), (5, 3, 7, 9), (2, 200, 2, 3)])
@pytest.mark.parametrize(
    "options", [{}, {"affine": False, "momentum": None}, {"track_running_stats": False}]
)
def test_batch_norm(kernels_run, threads, shape, options):
    torch.set_num_threads(threads)
    assert_like_float64(norm(shape[1], **options), images(*shape) * 3 + 2)
    assert kernels_run == ["batch_norm_forward", "batch_norm_backward"]


def test_batch_norm_keeps_a_small_variance_around_a_large_mean(kernels_run):
    layer, x = nn.BatchNorm2d(16, momentum=1), images(8, 16, 20, 20) + 3000
    with cpu_kernels():
        layer(x)
    assert kernels_run
    assert layer.running_var.tolist() == pytest.approx(x.double().var((0, 2, 3)).tolist(), 1e-5)


def test_batch_norm_and_relu_in_bfloat16(kernels_run):
    model = nn.Sequential(norm(32), nn.ReLU(inplace=True))
    assert_like_float64(model, images(8, 32, 9, 9, dtype=torch.bfloat16), tolerance=4e-3)
    assert kernels_run == ["batch_norm_forward", "gate_bfloat16", "batch_norm_backward"]


@pytest.mark.parametrize("layer", [nn.ReLU(), nn.ReLU(True), nn.GELU(), nn.GELU("tanh")], ids=str)
def test_activations_on_every_bfloat16_number(kernels_run, layer):
    every = torch.arange(1 << 16).to(torch.uint16).view(torch.bfloat16)
    # torch's own GELU kernels disagree with each other where x³ overflows.
    every = every.clamp(-1e12, 1e12) if isinstance(layer, nn.GELU) else every
    x = every.view(4, 32, 32, 16).permute(0, 3, 1, 2)
    ours, theirs = (
        outcome(layer, x, context, lambda module, x: module(x.clone()))
        for context in (cpu_kernels(), contextlib.nullcontext())
    )
    torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=1e-5, equal_nan=True)
    assert len(kernels_run) == 2


def used_twice(layer, x):
    y = layer(x)
    return y.sin() + y.relu() + y


def used_before_an_in_place_relu(layer, x):
    y = layer(x)
    return (y + 1) * y.relu_()


def changed_before_the_relu(layer, x):
    y = layer(x)
    with torch.no_grad():
        y -= 1
    return y.relu()


def changed_through_data(layer, x):
    y = layer(x)
    y.data.neg_()
    return y.relu()


def laid_out_anew_through_data(layer, x):
    x = x + 1
    result = layer(x).relu()
    x.data = x.data.contiguous()
    return result


def hooked_after_the_relu(layer, x):
    y = layer(x)
    result = functional.relu(y)
    y.register_hook(lambda gradient: gradient * 3)
    return result


def weighted_by_its_own_gradient(layer, x):
    y = layer(x)
    result = y.relu()
    return result * torch.autograd.grad(result.square().sum(), y, retain_graph=True)[0]


def recomputed(layer, x):
    return checkpoint(lambda x: layer(x).relu(), x, use_reentrant=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda layer, x: torch.relu(layer(x)),
        lambda layer, x: layer(x).add_(x).relu_(),
        lambda layer, x: layer(x)[1:].relu_(),
        lambda layer, x: layer(x).relu().permute(0, 2, 3, 1).sgn(),  # Its gradient has no memory.
        used_twice,
        used_before_an_in_place_relu,
        changed_before_the_relu,
        changed_through_data,
        laid_out_anew_through_data,
        hooked_after_the_relu,
        weighted_by_its_own_gradient,
        recomputed,
    ],
)
def test_a_relu_after_a_norm_is_right_however_it_is_used(kernels_run, function):
    assert_like_float64(norm(16), images(4, 16, 6, 6), function)
    assert bool(kernels_run) == (function is not recomputed)


def small_network():
    first = nn.Conv2d(16, 16, 3, padding=1, bias=False), nn.MaxPool2d(2), norm(16), nn.ReLU(True)
    return nn.Sequential(*first, nn.Conv2d(16, 16, 3, padding=1), nn.Tanh())


def test_a_gradient_penalty_has_gradients(kernels_run):
    def slopes(model, x):
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0]

    assert_like_float64(small_network(), images(4, 16, 12, 12), slopes, tolerance=2e-5)
    assert "convolve" in kernels_run


def test_a_gradient_penalty_in_bfloat16(kernels_run):
    def slopes(layer, x):
        return torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)[0]

    layer, x = nn.Conv2d(16, 16, 3, padding=1), images(4, 16, 12, 12, dtype=torch.bfloat16)
    exact = outcome(copy.deepcopy(layer).double(), x.double(), contextlib.nullcontext(), slopes)
    with torch.autocast("cpu", torch.bfloat16):
        ours = outcome(layer, x, cpu_kernels(), slopes)
    for found, wanted in zip(ours, exact, strict=True):
        assert (found - wanted).norm() <= 2e-2 * wanted.norm()
    assert library.has_amx() or "convolve" in kernels_run


def test_function_transforms_are_left_to_torch(kernels_run):
    def with_tangent(layer, x):
        return sum(torch.func.jvp(layer, (x,), (x.cos(),)))

    assert_like_float64(nn.Conv2d(16, 16, 3, padding=1), images(4, 16, 8, 8), with_tangent)
    assert not kernels_run


def test_a_whole_network_is_as_accurate_as_with_torch(kernels_run):
    model = MODEL_REGISTRY.get("resnet")(num_classes=10, depth=8)
    # Without ReLU's kinks, no rounding error can flip a mask and so hide all the others.
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            setattr(parent, name, nn.Tanh() if isinstance(child, nn.ReLU) else child)
    x, plain = images(32, 3, 32, 32), contextlib.nullcontext()

    def gradient(model, x, context):
        return torch.cat([each.flatten() for each in outcome(model, x, context)[2:]]).double()

    exact = gradient(copy.deepcopy(model).double(), x.double(), plain)
    ours, torchs = ((gradient(model, x, c) - exact).norm() for c in (cpu_kernels(), plain))
    assert "convolve" in kernels_run and ours <= 2 * torchs


class Stopping(HookBase):
    def after_step(self):
        if self.trainer.iter == 1:
            raise KeyboardInterrupt


def fit_pooled(folder, view=False, hooks=(), **overrides):
    class Head(nn.Linear):
        def forward(self, x):
            return super().forward(x.view(len(x), -1) if view else x.flatten(1))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), small_network(), Head(16 * 14 * 14, 3))
    data = torch.randn(128, 1, 28, 28), torch.randint(3, (128,))
    settings = {"SOLVER.MAX_ITER": 4, "SOLVER.IMS_PER_BATCH": 64, "SOLVER.BASE_LR": 0.001}
    settings |= {"SOLVER.OPTIMIZER": "sgd"}  # Adam would magnify the rounding of tiny gradients.
    settings |= {"OUTPUT_DIR": folder, "SOLVER.CHECKPOINT_PERIOD": 1, "NUM_THREADS": 2}
    settings |= {f"MODEL.{key}": value for key, value in overrides.items()}
    fit(model, data, overrides=settings, hooks=list(hooks), resume=True)
    return model.state_dict()


def test_a_plain_module_in_fit_uses_the_kernels_and_resumes_exactly(kernels_run):
    with_torch = fit_pooled("torch", CPU_KERNELS=False, CHANNELS_LAST=False)
    assert not kernels_run
    unbroken = fit_pooled("unbroken")
    assert {"convolve", "max_pool_backward", "batch_norm_backward"} <= set(kernels_run)
    torch.testing.assert_close(unbroken, with_torch, rtol=1e-3, atol=1e-5)
    with pytest.raises(KeyboardInterrupt):
        fit_pooled("broken", hooks=[Stopping()])
    torch.testing.assert_close(fit_pooled("broken"), unbroken, rtol=0, atol=0)


def test_a_model_that_calls_view_still_trains_and_is_told_the_cure(kernels_run, capsys):
    fit_pooled("run", view=True)
    assert not kernels_run and "Use .reshape" in capsys.readouterr().out


def test_without_a_compiler(kernels_run, monkeypatch, tmp_path, capsys):
    unbroken = fit_pooled("torch", CPU_KERNELS=False)
    with pytest.raises(KeyboardInterrupt):
        fit_pooled("with", hooks=[Stopping()])
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        patch.setenv("TOOLKIT_CACHE", str(tmp_path / "cache"))
        with pytest.raises(UserError, match=r"the C.. compiler no-such.* MODEL.CPU_KERNELS"):
            fit_pooled("refused", CPU_KERNELS=True)
        with pytest.raises(KeyboardInterrupt):
            fit_pooled("without", hooks=[Stopping()])
        fit_pooled("with")
    assert "The run began with CPU kernels" in capsys.readouterr().out
    # A run that began without the kernels goes on without them.
    torch.testing.assert_close(fit_pooled("without"), unbroken, rtol=0, atol=0)


def test_a_failed_build_warns_and_an_unwritable_cache_does_no_harm(monkeypatch, tmp_path, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "file"))
    assert library.load.__wrapped__().convolve
    monkeypatch.setenv("CXX", "false")
    assert library.load.__wrapped__() is None and "could not be built" in caplog.text


@pytest.mark.parametrize("damage", ["cut short", "overwritten", "a folder"])
def test_no_state_of_the_cache_ends_a_run(monkeypatch, tmp_path, damage):
    library.load()
    whole = library._read_cache()
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(library, "_compile", lambda output, flags: output.write_bytes(whole))
    loaded, path = library.load.__wrapped__(), library._cached_path()
    stored = path.read_bytes()
    if damage == "a folder":
        path.unlink()
        path.mkdir()
    else:
        path.write_bytes(stored[:9000] if damage == "cut short" else bytes(len(stored)))
    for kernels in loaded, library.load.__wrapped__():
        monkeypatch.setattr(library, "load", lambda kernels=kernels: kernels)
        assert_like_float64(norm(16), images(8, 16, 32, 32))
    assert damage == "a folder" or path.read_bytes() == stored


def test_other_calls_are_exactly_torchs(kernels_run):
    x, mask = images(4, 16, 20, 20).requires_grad_(), (images(4, 1, 20, 20) > 1.5).float()
    mask = mask.expand_as(x).contiguous(memory_format=torch.channels_last)

    def results():
        counts = functional.conv2d(mask, torch.ones(16, 16, 3, 3), padding=1)
        return (
            counts,
            functional.l1_loss(x, mask, weight=mask),
            torch.overrides.has_torch_function([x]),
        )

    with cpu_kernels():
        ours = results()
    torch.testing.assert_close(ours, results(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "shape", [(1, 16, 6, 6), (9, 16, 2, 2), (9, 16, 1, 8), (9, 1, 8, 8), (9, 3, 3, 2)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_results_have_torchs_strides(kernels_run, shape, dtype):
    count, channels, height, width = shape
    layouts = [
        images(*shape),
        torch.randn(shape),
        torch.randn(count, height, width, channels).permute(0, 3, 1, 2),
        images(2 * count, *shape[1:])[::2],
    ]
    layers = [nn.Conv2d(channels, 16, 3, padding=1), norm(channels), nn.ReLU(), nn.GELU()]
    layers += [nn.Sequential(norm(channels), nn.ReLU())] + [nn.MaxPool2d(2)] * (height > 1)
    for x, layer in itertools.product(layouts, layers):
        x = x.to(dtype) if channels < 16 else x.to(dtype).requires_grad_().view_as(x)
        with torch.autocast("cpu", enabled=dtype is torch.bfloat16):
            expected = layer(x).stride()
            with cpu_kernels():
                assert layer(x).stride() == expected, (layer, x.stride())


def test_a_run_whose_build_failed_resumes_without_the_kernels(kernels_run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(library, "load", functools.cache(lambda: None))
        with pytest.raises(UserError, match="could not be built"):
            fit_pooled("refused", CPU_KERNELS=True)
        with pytest.raises(KeyboardInterrupt):
            fit_pooled("run", hooks=[Stopping()])
    fit_pooled("run")
    assert not kernels_run


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_two_processes_agree_with_torchs_kernels(job, tmp_path, sharded):
    words = ["SOLVER.MAX_ITER", 3, "DATASETS.TEST", "[]", "DISTRIBUTED.FSDP", sharded]
    words += ["SOLVER.OPTIMIZER", "sgd", "SOLVER.IMS_PER_BATCH", 128, "SOLVER.BASE_LR", 0.01]
    weights = []
    for wanted in "true", "false":
        job(wanted, *words, "MODEL.CPU_KERNELS", wanted, procs=2, config="quickstart").wait()
        weights.append(load_task(tmp_path / wanted / "model_final.pth").state_dict())
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)
    assert any(not torch.equal(*pair) for pair in zip(*map(dict.values, weights), strict=True))


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="AVX2 is in use")
def test_the_avx2_build():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", "-k", "not fit", __file__]
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
