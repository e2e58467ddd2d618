"""The conversions, against networks written here in plain torch with the originals' key layouts."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from toolkit.config import load_config
from toolkit.engine import load_task
from toolkit.utils import UserError
from toolkit_hsivi.conversion import DDPM_TORCH, IMPROVED, convert, read_config
from toolkit_hsivi.teachers import alpha_bars
from toolkit_hsivi.unet_teachers import UNetTeacher, ddpm_torch, improved_diffusion

pytest.importorskip("diffusers")


def norm(width):
    return nn.GroupNorm(32, width)


def conv(before, after, stride=1):
    return nn.Conv2d(before, after, 3, stride, padding=1)


def attend(query, key, value):
    """Of (B, width, pixels)."""
    weights = (query.mT @ key / math.sqrt(query.shape[1])).softmax(dim=2)
    return value @ weights.mT


class Timed(nn.Sequential):
    def forward(self, x, time):
        for layer in self:
            x = layer(x, time) if isinstance(layer, DdpmBlock | ImprovedBlock) else layer(x)
        return x


class DdpmBlock(nn.Module):
    def __init__(self, before, after, time):
        super().__init__()
        self.norm1, self.conv1 = norm(before), conv(before, after)
        self.fc = nn.Linear(time, after)
        self.norm2, self.conv2 = norm(after), conv(after, after)
        self.skip = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x, time):
        hidden = self.conv1(F.silu(self.norm1(x))) + self.fc(F.silu(time))[..., None, None]
        return self.skip(x) + self.conv2(F.silu(self.norm2(hidden)))


class DdpmAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = norm(width)
        self.project_in = nn.Conv2d(width, 3 * width, 1)
        self.project_out = nn.Conv2d(width, width, 1)

    def forward(self, x):
        thirds = self.project_in(self.norm(x)).flatten(2).chunk(3, dim=1)
        return x + self.project_out(attend(*thirds).view_as(x))


class DdpmUNet(nn.Module):
    def __init__(self, widths=(32, 64, 32), blocks=1, attended=(1,)):
        super().__init__()
        self.width, time = widths[0], 4 * widths[0]
        self.embed = nn.Sequential(nn.Linear(self.width, time), nn.SiLU(), nn.Linear(time, time))
        self.in_conv = conv(3, self.width)
        self.downsamples, self.upsamples = nn.ModuleDict(), nn.ModuleDict()

        def block(before, level):
            plain = DdpmBlock(before, widths[level], time)
            return Timed(plain, DdpmAttention(widths[level])) if level in attended else plain

        skips = [self.width]
        for level, width in enumerate(widths):
            layers = self.downsamples[f"level_{level}"] = nn.ModuleList()
            for _ in range(blocks):
                layers.append(block(skips[-1], level))
                skips.append(width)
            if level < len(widths) - 1:
                layers.append(Timed(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(width, width, 3, 2)))
                skips.append(width)
        now = widths[-1]
        self.middle = Timed(
            DdpmBlock(now, now, time), DdpmAttention(now), DdpmBlock(now, now, time)
        )
        for level in reversed(range(len(widths))):
            layers = self.upsamples[f"level_{level}"] = nn.ModuleList()
            for _ in range(blocks + 1):
                layers.append(block(now + skips.pop(), level))
                now = widths[level]
            if level:
                layers.append(Timed(nn.Upsample(scale_factor=2), conv(now, now)))
        self.out_conv = nn.Sequential(norm(now), nn.SiLU(), conv(now, 3))
        self.blocks = blocks

    def forward(self, x, t):
        half = self.width // 2
        angles = t[:, None] * 10_000 ** (-torch.arange(half) / (half - 1))
        time, skips = self.embed(torch.cat([angles.sin(), angles.cos()], dim=1)), [self.in_conv(x)]
        for layers in self.downsamples.values():
            for layer in layers:
                skips.append(layer(skips[-1], time))
        x = self.middle(skips[-1], time)
        for layers in self.upsamples.values():
            for index, layer in enumerate(layers):
                x = layer(torch.cat([x, skips.pop()], dim=1) if index <= self.blocks else x, time)
        return self.out_conv(x)


class ImprovedBlock(nn.Module):
    def __init__(self, before, after, time):
        super().__init__()
        self.in_layers = nn.Sequential(norm(before), nn.SiLU(), conv(before, after))
        self.emb_layers = nn.Sequential(nn.SiLU(), nn.Linear(time, 2 * after))
        self.out_layers = nn.Sequential(norm(after), nn.SiLU(), nn.Dropout(0), conv(after, after))
        self.skip_connection = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x, time):
        scale, shift = self.emb_layers(time)[..., None, None].chunk(2, dim=1)
        hidden = self.out_layers[0](self.in_layers(x)) * (1 + scale) + shift
        return self.skip_connection(x) + self.out_layers[1:](hidden)


class ImprovedAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = norm(width)
        self.qkv, self.proj_out = nn.Conv1d(width, 3 * width, 1), nn.Conv1d(width, width, 1)

    def forward(self, x):
        heads = self.qkv(self.norm(x.flatten(2))).chunk(4, dim=1)
        mixed = torch.cat([attend(*head.chunk(3, dim=1)) for head in heads], dim=1)
        return x + self.proj_out(mixed).view_as(x)


class Halve(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.op = conv(width, width, stride=2)

    def forward(self, x):
        return self.op(x)


class Double(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = conv(width, width)

    def forward(self, x):
        return self.conv(F.interpolate(x, scale_factor=2))


class ImprovedUNet(nn.Module):
    def __init__(self, widths=(32, 32, 64), blocks=1, attended=(0, 2), classes=0):
        super().__init__()
        self.width, time = widths[0], 4 * widths[0]
        self.time_embed = nn.Sequential(
            nn.Linear(self.width, time), nn.SiLU(), nn.Linear(time, time)
        )
        self.label_emb = nn.Embedding(classes, time) if classes else None

        def block(before, level):
            attention = [ImprovedAttention(widths[level])] if level in attended else []
            return Timed(ImprovedBlock(before, widths[level], time), *attention)

        self.input_blocks, skips = nn.ModuleList([Timed(conv(3, self.width))]), [self.width]
        for level, width in enumerate(widths):
            for _ in range(blocks):
                self.input_blocks.append(block(skips[-1], level))
                skips.append(width)
            if level < len(widths) - 1:
                self.input_blocks.append(Timed(Halve(width)))
                skips.append(width)
        now = widths[-1]
        self.middle_block = Timed(
            ImprovedBlock(now, now, time), ImprovedAttention(now), ImprovedBlock(now, now, time)
        )
        self.output_blocks = nn.ModuleList()
        for level in reversed(range(len(widths))):
            for _ in range(blocks + 1):
                self.output_blocks.append(block(now + skips.pop(), level))
                now = widths[level]
            if level:
                self.output_blocks[-1].append(Double(now))
        self.out = nn.Sequential(norm(now), nn.SiLU(), conv(now, 6))

    def forward(self, x, t, labels=None):
        half = self.width // 2
        angles = t[:, None] * 10_000 ** (-torch.arange(half) / half)
        time, skips = self.time_embed(torch.cat([angles.cos(), angles.sin()], dim=1)), []
        if labels is not None:
            time = time + self.label_emb(labels)
        for block in self.input_blocks:
            skips.append(x := block(x, time))
        x = self.middle_block(x, time)
        for block in self.output_blocks:
            x = block(torch.cat([x, skips.pop()], dim=1), time)
        return self.out(x)


@torch.no_grad()
def randomised(kind, **options):
    """With norms that differ from each other, and attention that is far from uniform."""
    torch.manual_seed(0)
    network = kind(**options)
    for name, parameter in network.named_parameters():
        parameter.add_(0.1 * torch.randn_like(parameter) * (parameter.ndim == 1))
        parameter.mul_(3 if "qkv" in name or "project_in" in name else 1)
    return network


def inputs():
    return torch.randn(2, 3, 8, 8).double(), torch.tensor([32, 800])


def in_float64(network, time_layers):
    """In float32, each network's own rounding is as large as the tolerance of the comparison."""
    # The time's sines and cosines stay in float32, as diffusers computes them.
    time_layers.register_forward_pre_hook(lambda _, args: args[0].double())
    return network.double()


@pytest.mark.parametrize("saved_as", ["average", "model", "bare"])
@torch.no_grad()
def test_ddpm_torch_predicts_as_its_own_network(tmp_path, saved_as):
    network = randomised(DdpmUNet)
    weights = network.state_dict()
    stale = {name: 2 * tensor for name, tensor in weights.items()}
    forms = {
        "average": {"model": stale, "ema": {"decay": 0.9999, "shadow": weights}, "epoch": 2040},
        "model": {"model": {f"module.{name}": tensor for name, tensor in weights.items()}},
        "bare": weights,
    }
    torch.save(forms[saved_as], tmp_path / "teacher.pt")
    teacher, batch = ddpm_torch(tmp_path / "teacher.pt", 32), inputs()
    assert_close(teacher.alpha_bars, alpha_bars("linear").float(), atol=0, rtol=1e-3)
    expected = in_float64(network, network.embed)(*batch)
    assert_close(teacher.double()(*batch), expected, atol=2e-5, rtol=0)
    assert teacher.shape == (3, 32, 32)


@pytest.mark.parametrize("classes", [0, 3])
@torch.no_grad()
def test_improved_diffusion_predicts_as_its_own_network(tmp_path, classes):
    network = randomised(ImprovedUNet, classes=classes)
    torch.save(network.state_dict(), tmp_path / "teacher.pt")
    teacher = improved_diffusion(tmp_path / "teacher.pt", 16)
    batch = *inputs(), torch.tensor([2, 0]) if classes else None
    assert_close(teacher.alpha_bars, alpha_bars("cosine").float(), atol=0, rtol=1e-3)
    expected = in_float64(network, network.time_embed)(*batch)[:, :3]
    assert_close(teacher.double()(*batch), expected, atol=2e-5, rtol=0)
    assert len(teacher.classes) == classes

    rebuilt = improved_diffusion(tmp_path / "gone.pt", 16, blueprint=teacher.blueprint)
    rebuilt.load_state_dict(teacher.state_dict())
    assert_close(rebuilt.double()(*batch), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "multipliers", "blocks", "attended", "expected"),
    [
        (DdpmUNet, (1, 2, 2, 2), 2, (1,), 35_746_307),
        (DdpmUNet, (1, 2, 2, 2, 4), 2, (2,), 78_700_803),
        (ImprovedUNet, (1, 2, 3, 4), 3, (2, 3), 121_063_942),
    ],
)
def test_the_published_sizes(kind, multipliers, blocks, attended, expected):
    with torch.device("meta"):
        weights = kind([128 * m for m in multipliers], blocks, attended).state_dict()
        weights = convert(weights, DDPM_TORCH if kind is DdpmUNet else IMPROVED, heads=4)
        config = read_config(weights) | {"sample_size": 64}
        unet = UNetTeacher({"unet": config, "scheduler": {}}, weights).unet
    assert sum(parameter.numel() for parameter in unet.parameters()) == expected


def test_a_wrong_file_is_answered_with_the_layout(tmp_path):
    path, weights = tmp_path / "teacher.pt", DdpmUNet().state_dict()
    with pytest.raises(UserError, match=r"no checkpoint file.*downsamples\.level_"):
        ddpm_torch(path, 32)
    for content, problem in [
        ({"epoch": 3}, "unknown tensor epoch"),
        ({}, "no tensor for"),
        (weights | {"out_conv.2.weight": 3}, "does not hold this teacher"),
        (ImprovedUNet().state_dict(), r"unknown tensor time_embed\.0"),
        ({k: v for k, v in weights.items() if k != "middle.2.fc.bias"}, "Missing.*mid_block"),
        (weights | {"in_conv.bias": torch.zeros(5)}, r"conv_in\.bias.*\[5\]"),
    ]:
        torch.save(content, path)
        with pytest.raises(UserError, match=f"{problem}.*cifar10_2040"):
            ddpm_torch(path, 32)
    torch.save(weights, path)
    with pytest.raises(UserError, match=r"unknown tensor embed\.0.*input_blocks"):
        improved_diffusion(path, 32)
    with pytest.raises(ValueError, match="multiple of 4"):
        ddpm_torch(path, 30)


@pytest.mark.parametrize(
    ("recipe", "teacher", "grid", "schedule", "batch", "rates", "warm_rates"),
    [
        ("cifar10_paper", "ddpm_torch", "quad", "stepped", 128, (1.6e-5, 8e-5), (1.6e-6, 8e-7)),
        ("celeba64", "ddpm_torch", "quad", "cosine", 128, (1e-5, 5e-5), (1e-6, 5e-6)),
        ("imagenet64", "improved_diffusion", "uniform", "cosine", 256, (1e-5, 5e-5), (1e-6, 5e-6)),
    ],
)
def test_the_papers_recipes(recipe, teacher, grid, schedule, batch, rates, warm_rates):
    for steps, suffix in (10, ""), (15, "_15_steps"), (5, "_5_steps"):
        cfg = load_config(f"hsivi/{recipe}{suffix}")
        keys, solver = cfg.HSIVI, cfg.SOLVER
        found = keys.TEACHER.NAME, keys.SKIP_TYPE, keys.NUM_STEPS, solver.IMS_PER_BATCH
        assert found == (teacher, grid, steps, batch)
        assert set(keys.TEACHER.ARGS) == {"checkpoint", "size"}
        assert {keys.F_SCHEDULER.NAME, solver.SCHEDULER.NAME} == {f"hsivi_{schedule}"}
        assert (warm_rates if steps == 5 else rates) == (solver.BASE_LR, keys.F_LR)
        assert keys.WARM_START.endswith(f"{recipe}/model_final.pth") == (steps == 5)
        assert (keys.LAYER_WEIGHT_POWER, keys.ANTITHETIC) == (2, False)


def test_the_imagenet_recipes_train_and_outlive_their_teacher(train, tmp_path):
    teacher = tmp_path / "teacher.pt"
    torch.save(ImprovedUNet((32,), attended=()).state_dict(), teacher)
    small = ["HSIVI.TEACHER.ARGS.checkpoint", str(teacher), "HSIVI.TEACHER.ARGS.size", 4]
    small += ["SOLVER.IMS_PER_BATCH", 2, "SOLVER.MAX_ITER", 2, "HSIVI.F_LEARNING_TIMES", 2]
    ten = train(*small, "FID.STATISTICS", "", recipe="hsivi/imagenet64")
    assert ten.model.log_gamma.shape == (3, 4, 4) and ten.model.log_gamma.abs().sum() > 0

    width = 3 * 7 * 7
    np.savez(tmp_path / "real.npz", mu=np.zeros(width), sigma=np.eye(width))
    small += ["FID.STATISTICS", str(tmp_path / "real.npz"), "FID.EXTRACTOR", "pixels"]
    small += ["SAMPLING.EVAL_COUNT", 2, "HSIVI.WARM_START", ten.final]
    five = train(*small, recipe="hsivi/imagenet64_5_steps")
    assert set(five.results) == {"real", "real_ddim5"}
    teacher.unlink()
    assert load_task(five.final).model.times.tolist() == [0, 166, 332, 498, 664, 830]
