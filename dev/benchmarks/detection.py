"""Times a training step on BCCD against a plain loop around torchvision's Faster R-CNN.

    python -m dev.benchmarks.detection DATASETS.ROOT FOLDER

The trainer and the plain loop alternate step by step, so that other load on the machine slows both
equally. Each step includes reading its four images.
"""

import itertools
import statistics
import sys
import tempfile
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from PIL import Image
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign
from torchvision.transforms.v2 import functional

from toolkit.config import load_config
from toolkit.engine import DefaultTrainer, HookBase
from toolkit.utils import ArgumentParser, exit_status, number, require

_WARM_UP = 3
_BACKBONE, _SCALES, _RATIOS = "resnet18.a1_in1k", (2.5, 4.375, 8.75), (0.5, 1.0, 2.0)
_SAME_DETECTOR = {
    "MODEL.ARGS": {
        **{"backbone": f"timm/{_BACKBONE}", "strides": [8, 16], "channels": 96},
        **{"anchor_scales": _SCALES, "aspect_ratios": _RATIOS, "head_width": 256},
        "freeze_norm": True,
        "options": {  # torchvision's defaults, except for the number of sampled regions
            **{"rpn_pre_nms_top_n_train": 2000, "rpn_post_nms_top_n_train": 2000},
            **{"box_batch_size_per_image": 96, "box_positive_fraction": 0.25},
        },
    },
    "INPUT.SIZE": [240, 320],
    "INPUT.AUGMENTATIONS": ["RandomHorizontalFlip"],
    "SOLVER.FREEZE": [],
    "SOLVER.IMS_PER_BATCH": 4,
    "EMA.ENABLED": False,
}


class _PlainBackbone(nn.Module):
    out_channels = 96

    def __init__(self) -> None:
        super().__init__()
        timm = require("timm", extra="detection")
        options = {"features_only": True, "out_indices": (2, 3)}
        self.body = timm.create_model(_BACKBONE, pretrained=True, **options)
        self.fpn = FeaturePyramidNetwork([128, 256], self.out_channels)

    def forward(self, images: torch.Tensor) -> Any:
        return self.fpn(OrderedDict(zip("01", self.body(images), strict=True)))


def _plain_steps(dataset: Any) -> Iterator[None]:
    """The loop that one would write without the toolkit. It yields after each step."""
    sizes = tuple(tuple(scale * stride for scale in _SCALES) for stride in (8, 16))
    model = FasterRCNN(
        _PlainBackbone(),
        min_size=240,
        max_size=320,
        rpn_anchor_generator=AnchorGenerator(sizes, (_RATIOS,) * 2),
        box_roi_pool=MultiScaleRoIAlign(["0", "1"], 7, 2),
        box_head=TwoMLPHead(96 * 7**2, 256),
        box_predictor=FastRCNNPredictor(256, len(dataset.classes) + 1),
        box_batch_size_per_image=96,
    )
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval().requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    annotations = itertools.cycle([dataset[index][1] for index in range(64)])
    while True:
        images, targets = [], []
        for each in itertools.islice(annotations, 4):
            image = functional.pil_to_tensor(Image.open(each["path"])) / 255
            boxes, labels = each["boxes"].float(), each["labels"] + 1
            if torch.rand(()) < 0.5:
                image, boxes[:, [2, 0]] = image.flip(2), image.shape[2] - boxes[:, [0, 2]]
            kept = (boxes[:, 2:] > boxes[:, :2]).all(1)
            images.append(image)
            targets.append({"boxes": boxes[kept], "labels": labels[kept]})
        optimizer.zero_grad()
        torch.stack(list(model(images, targets).values())).sum().backward()
        optimizer.step()
        yield


class _TakeTurns(HookBase):
    """Runs one step of the plain loop after each trainer step, and records the times around it."""

    def before_train(self) -> None:
        self.plain_steps = _plain_steps(self.trainer.train_dataset)
        self.wall: list[float] = []
        self.cpu: list[float] = []

    def after_step(self) -> None:
        self._note()
        next(self.plain_steps)
        self._note()

    def _note(self) -> None:
        self.wall.append(time.perf_counter())
        self.cpu.append(time.process_time())


def _compare(overrides: Sequence[Any], steps: int) -> str:
    turns = _TakeTurns()

    class Trainer(DefaultTrainer):
        def build_hooks(self) -> list[HookBase]:
            return [*super().build_hooks(), turns]

    with tempfile.TemporaryDirectory() as folder:
        words = ["OUTPUT_DIR", folder, "SOLVER.MAX_ITER", _WARM_UP + steps + 1, "LOG_PERIOD", 20]
        words += ["DATASETS.TEST", [], "SOLVER.CHECKPOINT_PERIOD", 0, "TEST.FLIP", False]
        words += ["MODEL.DEVICE", "cpu", "DATALOADER.NUM_WORKERS", 0]
        Trainer(load_config("detection/bccd", [*words, *overrides])).train()
    parts = []
    for name, clock in ("wall", turns.wall), ("CPU", turns.cpu):
        spans = [end - start for start, end in itertools.pairwise(clock[2 * _WARM_UP :])]
        plain, ours = statistics.median(spans[0::2]), statistics.median(spans[1::2])
        parts.append(f"{ours / plain:.2f} in {name} time ({ours:.3f} s / {plain:.3f} s)")
    return ", ".join(parts)


def main(argv: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="python -m dev.benchmarks.detection", description=__doc__)
    parser.add_argument("--steps", type=number(int, 1), default=20, help="default: 20")
    parser.add_overrides()
    args = parser.parse_args(argv)
    same = [word for pair in _SAME_DETECTOR.items() for word in pair]
    ratios = {
        "the same Faster R-CNN": _compare([*same, *args.opts], args.steps),
        "detection/bccd": _compare(args.opts, args.steps),
    }
    print("\nOur median step over the plain loop's:")
    for name, ratio in ratios.items():
        print(f"  {name}: {ratio}")


if __name__ == "__main__":
    sys.exit(exit_status(main))
