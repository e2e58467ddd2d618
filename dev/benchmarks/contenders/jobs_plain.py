"""The jobs of the table of ratios, as a careful user would write them.

The loops use fused AdamW and channels-last images. They log nothing and save nothing.
"""

import csv
import functools
import importlib
import itertools
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import timm
import torch
import torch.distributed as dist
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import swa_utils
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets, transforms, tv_tensors
from torchvision.transforms import v2
from torchvision.utils import save_image
from transformers import AutoTokenizer, BertForSequenceClassification, GPT2LMHeadModel

from dev.benchmarks import jobs
from dev.benchmarks.trial import DEVICE, Clock, Trial
from toolkit.modeling import MODEL_REGISTRY

# The projects' rows train the projects' networks, and take nothing else from the toolkit.
for _name in "toolkit_diffusion", "toolkit_segmentation":
    importlib.import_module(_name)

_WORKERS = 2
_TO_INPUT = [transforms.ToTensor(), transforms.Normalize(0.45, 0.225)]


def _placed(value: Any) -> Any:
    has_images = isinstance(value, nn.Module) or value.ndim == 4
    return value.to(DEVICE, memory_format=torch.channels_last) if has_images else value.to(DEVICE)


def _slices(data: tuple[Tensor, Tensor], size: int) -> Iterator[Any]:
    while True:
        for indices in torch.randperm(len(data[0])).split(size):
            yield data[0][indices], data[1][indices]


def _loop(model: Any, batches: Iterable[Any], clock: Clock | None) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), fused=not clock or clock.trial.fused)
    for inputs, targets in batches:
        optimizer.zero_grad()
        cross_entropy(model(_placed(inputs)), targets.to(DEVICE)).backward()
        optimizer.step()
        if clock:
            clock.tick()


def _epochs(loader: Iterable[Any]) -> Iterable[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


def fit_tensors(trial: Trial, size: str) -> None:
    _loop(_placed(jobs.mlp(size)), _slices(jobs.rows(), jobs.MLP_SIZES[size][1]), Clock(trial))


def fit_dataset(trial: Trial, size: str) -> None:
    loader = DataLoader(jobs.NumpyRows(), jobs.MLP_SIZES[size][1], shuffle=True)
    _loop(_placed(jobs.mlp(size)), _epochs(loader), Clock(trial))


def fit_ranks(trial: Trial, size: str) -> None:
    jobs.become_two_ranks()
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(_placed(jobs.mlp(size)))
    clock = None if dist.get_rank() else Clock(trial)
    _loop(model, _slices(jobs.rows(), jobs.MLP_SIZES[size][1] // 2), clock)


def fit_unet(trial: Trial, size: str) -> None:
    _loop(_placed(jobs.UNet()), _slices(jobs.masks(), int(size)), Clock(trial))


def sweep(trial: Trial, size: str) -> None:
    subprocess.run([sys.executable, "-m", "dev.benchmarks.contenders.for_loop"], check=True)


@torch.inference_mode()
def predict_tensors(trial: Trial, size: str, scores: bool = False) -> Any:
    model, (inputs, targets) = _placed(jobs.mlp(size)).eval(), jobs.rows(200_000)
    parts = inputs.split(jobs.MLP_SIZES[size][1])
    logits = torch.cat([model(part.to(DEVICE)).cpu() for part in parts])
    if scores:
        return cross_entropy(logits, targets), (logits.argmax(1) == targets).float().mean()
    return logits


def train_images(trial: Trial, model: str) -> None:
    crop = transforms.RandomResizedCrop(224, scale=(0.5, 1))
    steps = transforms.Compose([crop, transforms.RandomHorizontalFlip(), *_TO_INPUT])
    dataset = datasets.ImageFolder(trial.data, steps)
    loader = DataLoader(dataset, jobs.IMAGE_BATCH, shuffle=True, num_workers=_WORKERS)
    _loop(_placed(timm.create_model(model, num_classes=2)), _epochs(loader), Clock(trial))


def train_causal(trial: Trial, size: str) -> None:
    model: Any = _placed(GPT2LMHeadModel.from_pretrained(f"{trial.data}/gpt2")).train()
    optimizer, clock = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), Clock(trial)
    while True:
        tokens = torch.randint(50_000, (jobs.CAUSAL_BATCH, jobs.CONTEXT), device=DEVICE)
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        clock.tick()


class _Masks(Dataset[Any]):
    def __init__(self, folder: str, side: int) -> None:
        self.images = sorted(Path(folder, "images").iterdir())
        fit = [v2.Resize(side), v2.CenterCrop(side)]
        augment = [v2.RandomCrop(side, padding=2), v2.RandomHorizontalFlip()]
        self.steps = v2.Compose([*fit, *augment])

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Any:
        path = self.images[index]
        mask = tv_tensors.Mask(Image.open(path.parents[1] / "masks" / f"{path.stem}.png"))
        image, mask = self.steps(Image.open(path), mask)
        return transforms.Compose(_TO_INPUT)(image), mask[0].long()


def train_masks(trial: Trial, size: str) -> None:
    side, arguments = jobs.SEGMENTERS[size]
    model = MODEL_REGISTRY.get("segmentation_unet")(jobs.MASK_CLASSES, 3, **arguments)
    dataset = _Masks(trial.data, side)
    loader = DataLoader(dataset, jobs.IMAGE_BATCH, shuffle=True, num_workers=_WORKERS)
    _loop(_placed(model), _epochs(loader), Clock(trial))


def _denoiser(size: str) -> Any:
    side, arguments = jobs.DENOISERS[size]
    return _placed(MODEL_REGISTRY.get("diffusion_unet")(3, (side, side), **arguments))


def _denoise(model: nn.Module, noisy: Tensor, sigma: Tensor) -> Tensor:
    """Karras et al.'s preconditioning, for pixels with a deviation of 0.5."""
    level = sigma.view(-1, 1, 1, 1)
    deviation = (level**2 + 0.25).sqrt()
    output: Tensor = model(noisy / deviation, sigma)
    return 0.25 / deviation**2 * noisy + 0.5 * level / deviation * output


def train_diffusion(trial: Trial, size: str) -> None:
    side, model, clock = jobs.DENOISERS[size][0], _denoiser(size), Clock(trial)
    steps = transforms.Compose([transforms.Resize(side), transforms.CenterCrop(side), *_TO_INPUT])
    dataset = datasets.ImageFolder(trial.data, steps)
    loader = DataLoader(dataset, jobs.IMAGE_BATCH, shuffle=True, num_workers=_WORKERS)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-4, fused=True)
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.999))
    for images, _ in _epochs(loader):
        clean = _placed(images)
        sigma = (1.2 * torch.randn(len(clean), device=DEVICE) - 1.2).exp()
        noisy = clean + sigma.view(-1, 1, 1, 1) * torch.randn_like(clean)
        errors = (_denoise(model, noisy, sigma) - clean).square().mean((1, 2, 3))
        optimizer.zero_grad()
        (errors * (sigma**2 + 0.25) / (0.5 * sigma) ** 2).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        average.update_parameters(model)
        clock.tick()


@torch.inference_mode()
def sample(trial: Trial, count: str) -> None:
    """Euler's method, which calls the network as often as our default sampler does."""
    side, model = jobs.DENOISERS["large"][0], _denoiser("large").eval()
    levels = torch.linspace(80 ** (1 / 7), 0.01 ** (1 / 7), jobs.SAMPLING_STEPS) ** 7
    x = _placed(levels[0] * torch.randn(int(count), 3, side, side))
    for sigma, following in itertools.pairwise([*levels.tolist(), 0]):
        x = x.lerp(_denoise(model, x, x.new_full((len(x),), sigma)), 1 - following / sigma)
    for number, image in enumerate(x):
        save_image(image, f"{trial.folder}/{number}.png", normalize=True, value_range=(-1, 1))


def export(trial: Trial, suffix: str) -> None:
    """Unlike `toolkit export`, this does not read the file back to check it."""
    model = timm.create_model("resnet18", num_classes=2).eval()
    example, shapes = (torch.randn(2, 3, 224, 224),), [{0: torch.export.Dim("batch")}]
    path = f"{trial.folder}/model.{suffix}"
    if suffix == "onnx":
        torch.onnx.export(model, example, path, dynamic_shapes=shapes)
    else:
        torch.export.save(torch.export.export(model, example, dynamic_shapes=shapes), path)


def _write(trial: Trial, lines: Iterable[Any]) -> None:
    with Path(trial.folder, "out.csv").open("w", newline="") as file:
        csv.writer(file).writerows(lines)


@torch.inference_mode()
def predict_images(trial: Trial, size: str) -> None:
    model = _placed(timm.create_model("resnet18", num_classes=2)).eval()
    steps = transforms.Compose([transforms.Resize(235), transforms.CenterCrop(224), *_TO_INPUT])
    dataset = datasets.ImageFolder(f"{trial.data}/{size}", steps)
    loader = DataLoader(dataset, jobs.PREDICTION_BATCH, num_workers=_WORKERS)
    shares = torch.cat([model(_placed(images)).softmax(1) for images, _ in loader])
    _write(trial, zip(dataset.samples, shares.tolist(), strict=True))


def _text_batches(trial: Trial, name: str, model: str, **options: Any) -> Iterator[Any]:
    """Yield the texts of a file in batches of similar lengths."""
    tokenizer = AutoTokenizer.from_pretrained(f"{trial.data}/{model}", **options)
    texts = sorted(Path(trial.data, name).read_text().splitlines(), key=len)
    for start in range(0, len(texts), jobs.PREDICTION_BATCH):
        batch = texts[start : start + jobs.PREDICTION_BATCH]
        yield tokenizer, tokenizer(batch, padding=True, return_tensors="pt").to(DEVICE)


@torch.inference_mode()
def predict_texts(trial: Trial, name: str) -> None:
    model = _placed(BertForSequenceClassification.from_pretrained(f"{trial.data}/bert"))
    shares = [model(**batch).logits.softmax(1) for _, batch in _text_batches(trial, name, "bert")]
    _write(trial, torch.cat(shares).tolist())


@torch.inference_mode()
def generate(trial: Trial, name: str) -> None:
    model, texts = _placed(GPT2LMHeadModel.from_pretrained(f"{trial.data}/gpt2")), []
    for tokenizer, batch in _text_batches(trial, name, "gpt2", padding_side="left"):
        tokens = model.generate(**batch, max_new_tokens=jobs.NEW_TOKENS, do_sample=False)
        texts += tokenizer.batch_decode(tokens)
    _write(trial, zip(texts))


_JOBS: dict[str, Any] = {
    "fit_tensors": fit_tensors,
    "fit_dataset": fit_dataset,
    "fit_ranks": fit_ranks,
    "fit_unet": fit_unet,
    "evaluate_tensors": functools.partial(predict_tensors, scores=True),
    "predict_tensors": predict_tensors,
    "train_images": train_images,
    "train_causal": train_causal,
    "train_masks": train_masks,
    "train_diffusion": train_diffusion,
    "sample": sample,
    "export": export,
    "eval_only": predict_images,
    "predict_images": predict_images,
    "predict_texts": predict_texts,
    "generate": generate,
    "sweep": sweep,
}


def train(trial: Trial) -> None:
    jobs.run_job(_JOBS, trial)
