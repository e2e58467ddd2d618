"""Put timm's and torchvision's architectures through the proof, and through a loop in float64.

    python -m dev.architectures [--amp] [NAME ...]

Each takes one step in two chunks, with random weights and small images. A row gives the relative
error of the update against float64, for the toolkit and for plain PyTorch in the same precision,
and whatever the proof did not accept. The exit status is 1 if it raised a false alarm, or if the
toolkit's error is far above PyTorch's own.
"""

import argparse
import copy
import io
import logging
import sys
from typing import Any

import timm
import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional

from toolkit.config import get_cfg
from toolkit.data import MapLoader
from toolkit.engine import Optimization, Runtime, build_timeline, place_task
from toolkit.engine.step.proof import CHECKED
from toolkit.modeling.cpu_kernels import substitution
from toolkit.tasks import Task
from toolkit.utils import UserError

TORCHVISION = """
    alexnet convnext_tiny densenet121 efficientnet_b0 mnasnet0_5 mobilenet_v2 mobilenet_v3_small
    regnet_y_400mf resnet18 resnet50 resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 swin_t
""".split()  # noqa: SIM905
TIMM = """
    convmixer_768_32 convnextv2_atto cs3darknet_focus_s dla34 dpn48b edgenext_xx_small
    efficientvit_b0 fastvit_t8 ghostnet_100 hrnet_w18_small lcnet_050 legacy_seresnet18 mixnet_s
    mobilenetv4_conv_small mobileone_s0 mobilevit_xxs nf_resnet26 poolformer_s12 pvt_v2_b0
    repvgg_a0 res2net50_14w_8s resnest14d resnetv2_18 rexnet_100 selecsls42 skresnet18 tinynet_e
    vovnet39a xcit_nano_12_p16_224
""".split()  # noqa: SIM905

BATCH, CHUNKS, SIDE, CLASSES = 8, 2, 64, 10


class Classifier(Task):
    offers_channels_last = True

    def loss(self, batch: Any) -> Tensor:
        return functional.cross_entropy(self.model(batch[0]), batch[1])


def build(name: str) -> nn.Module:
    """Build a model without dropout, whose masks would differ in float64."""
    model: nn.Module
    if name in TORCHVISION:
        model = torchvision.models.get_model(name, num_classes=CLASSES)
    else:
        model = timm.create_model(name, num_classes=CLASSES, drop_rate=0.0)
    for module in model.modules():
        if isinstance(module, nn.Dropout | torchvision.ops.StochasticDepth):
            module.p = 0.0
    return model


def gradient_of(model: nn.Module) -> Tensor:
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).double()


def plain_gradient(model: nn.Module, images: Tensor, labels: Tensor, amp: bool) -> Tensor:
    model = copy.deepcopy(model).to(images.dtype)
    for inputs, targets in zip(images.chunk(CHUNKS), labels.chunk(CHUNKS), strict=True):
        with torch.autocast("cpu", enabled=amp):
            loss = functional.cross_entropy(model(inputs), targets)
        (loss / CHUNKS).backward()
    return gradient_of(model)


def run(name: str, amp: bool) -> bool:
    """Print the row of one architecture, and return whether it passed."""
    torch.manual_seed(0)
    cfg = get_cfg()
    settings = {"IMS_PER_BATCH": BATCH, "ACCUMULATION_STEPS": CHUNKS, "MAX_ITER": 1}
    settings |= {"AMP.ENABLED": amp}
    cfg.merge_from_list([word for key in settings for word in (f"SOLVER.{key}", settings[key])])
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "SEED", 0, "DATALOADER.NUM_WORKERS", 0])
    task = Classifier(cfg, {})
    task.model = build(name)
    images, labels = torch.randn(BATCH, 3, SIDE, SIDE), torch.randint(CLASSES, (BATCH,))
    exact = plain_gradient(task.model, images.double(), labels, amp=False)
    torchs = plain_gradient(task.model, images, labels, amp)

    runtime = Runtime.from_config(cfg)
    samples = list(zip(images, labels, strict=True))
    loader = MapLoader(samples, runtime.plan, lambda generator: torch.arange(BATCH))
    optimization = Optimization(place_task(task, runtime), build_timeline(cfg, loader))
    chunks, gradients = next(loader.steps(0)), []
    log, logger = io.StringIO(), logging.getLogger("toolkit")
    logger.handlers, logger.propagate = [logging.StreamHandler(log)], False
    logger.setLevel(logging.INFO)
    optimization.prepare(0, chunks)
    try:
        optimization.update(chunks, [lambda: gradients.append(gradient_of(task.model))])
    except UserError as error:
        print(f"{name:24} refused: {error}")
        return False
    ours, theirs = (float((each - exact).norm() / exact.norm()) for each in (gradients[0], torchs))
    others = [f"{k}: {v or 'off'}" for k, v in optimization.proof.verdicts.items() if v != CHECKED]
    alarms = [line for line in log.getvalue().splitlines() if line.startswith("Not using")]
    print(f"{name:24} {ours:8.1e} {theirs:8.1e}  {'; '.join(others + alarms)}", flush=True)
    return not any("differs" in line for line in alarms) and ours <= max(10 * theirs, 2e-2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=TORCHVISION + TIMM)
    parser.add_argument("--amp", action="store_true", help="compute in bfloat16")
    args = parser.parse_args()
    # Let the kernels take these small images, as they would take real ones.
    vars(substitution)["_MIN_VALUES"] = 1 << 12
    print(f"{'':24} {'toolkit':>8} {'torch':>8}")
    failed = [name for name in args.names if not run(name, args.amp)]
    print(f"{len(failed)} of {len(args.names)} failed: {', '.join(failed) or 'none'}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
