"""Compares SimCLR's images per second with lightly's.

    python -m dev.benchmarks.simclr

Both sides train the backbone of `self_supervised/simclr` with that recipe's views, batch size and
optimizer, on random 32×32 images in memory. They alternate, so that other load on the machine slows
both. The toolkit's side is the whole trainer, including the probe and logging. lightly's side is a
plain loop, which is timed with and without loader workers.
"""

import contextlib
import io
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from toolkit.config import CfgNode, load_config
from toolkit.data import DATASET_REGISTRY, ResidentImages
from toolkit.engine import DefaultTrainer, HookBase, default_setup
from toolkit.modeling import MODEL_REGISTRY, without_head
from toolkit.utils import ArgumentParser
from toolkit.utils import device as devices

_WARMUP = 3


@DATASET_REGISTRY.register()
def benchmark_pictures(count: int = 8192) -> ResidentImages:
    """`count` random RGB images of 32×32 pixels in ten classes, for timing only."""
    images = torch.randint(256, (count, 3, 32, 32), dtype=torch.uint8)
    return ResidentImages(images, torch.arange(count) % 10, list("0123456789"))


class _Stopwatch(HookBase):
    """Times the steps after the warm-up."""

    def __init__(self, clock: Callable[[], float], steps: int) -> None:
        self.clock, self.steps = clock, steps
        self.times: list[float] = []

    def after_step(self) -> None:
        self.note(self.trainer.iter, self.trainer.model)

    def note(self, step: int, model: torch.nn.Module) -> None:
        if step + 1 in (_WARMUP, _WARMUP + self.steps):
            next(model.parameters()).sum().item()  # waits for the device
            self.times.append(self.clock())


def _ours(cfg: CfgNode, watch: _Stopwatch) -> None:
    class Trainer(DefaultTrainer):
        def build_hooks(self) -> list[HookBase]:
            return [watch, *super().build_hooks()]

    with contextlib.redirect_stdout(io.StringIO()):
        Trainer(cfg).train()


class _Pictures(Dataset[Any]):
    """Gives PIL images to a transform, as torchvision's CIFAR10 does."""

    def __init__(self, transform: Any) -> None:
        self.arrays = benchmark_pictures().images.permute(0, 2, 3, 1).contiguous().numpy()
        self.transform = transform

    def __len__(self) -> int:
        return len(self.arrays)

    def __getitem__(self, index: int) -> Any:
        return self.transform(Image.fromarray(self.arrays[index]))


def _lightly(cfg: CfgNode, watch: _Stopwatch, workers: int) -> None:
    # Without this variable, importing lightly contacts its server to check the version.
    os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead
    from lightly.transforms import SimCLRTransform

    device, batch = devices.select(cfg.MODEL.DEVICE), cfg.SOLVER.IMS_PER_BATCH
    transform = SimCLRTransform(cfg.VIEWS.SIZE[0], cj_strength=0.5, min_scale=0.3, gaussian_blur=0)
    loader = DataLoader(_Pictures(transform), batch, shuffle=True, num_workers=workers)
    backbone = without_head(MODEL_REGISTRY.get(cfg.MODEL.NAME)(num_classes=2, **cfg.MODEL.ARGS))
    model = torch.nn.Sequential(backbone, SimCLRProjectionHead(cfg.MODEL.ARGS.widths[-1], 512, 128))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), cfg.SOLVER.BASE_LR)
    criterion = NTXentLoss(0.2)
    for step, views in zip(range(_WARMUP + watch.steps), loader, strict=False):
        images = torch.cat(views).to(device, memory_format=torch.channels_last)
        optimizer.zero_grad()
        criterion(*model(images).chunk(2)).backward()
        optimizer.step()
        watch.note(step, model)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30, choices=range(1, 61), metavar="1..60")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 21), metavar="1..20")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; no workers")
    args = parser.parse_args()
    contenders: dict[str, Callable[[CfgNode, _Stopwatch], None]] = {"ours": _ours}
    contenders["lightly"] = lambda cfg, watch: _lightly(cfg, watch, 0)
    if not args.cpu_time:
        contenders["lightly, 2 workers"] = lambda cfg, watch: _lightly(cfg, watch, 2)
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    opts = ["DATASETS.TRAIN", "benchmark_pictures", "DATASETS.TEST", []]
    opts += ["TEST.EVAL_FIRST", "false", "SOLVER.MAX_ITER", str(_WARMUP + args.steps)]
    for _ in range(args.rounds):
        for name, contender in contenders.items():
            watch = _Stopwatch(time.process_time if args.cpu_time else time.monotonic, args.steps)
            with tempfile.TemporaryDirectory() as folder:
                cfg = load_config("self_supervised/simclr", [*opts, "OUTPUT_DIR", folder])
                default_setup(cfg)
                contender(cfg, watch)
            start, end = watch.times
            rates[name].append(args.steps * cfg.SOLVER.IMS_PER_BATCH / (end - start))
    medians = {name: statistics.median(found) for name, found in rates.items()}
    for name, rate in medians.items():
        print(f"{name:20}{rate:8.0f} images/s")
    print(f"ours / lightly's best: {medians.pop('ours') / max(medians.values()):.2f}")


if __name__ == "__main__":
    main()
