"""The benchmarks' input files."""

import os
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from toolkit.config import get_cfg
from toolkit.data import ResidentImages, build_dataset


def _fashion_mnist() -> tuple[torch.Tensor, torch.Tensor]:
    """The shipped sample, repeated to the full set's 60,000 images, to need no download."""
    cfg = get_cfg()
    cfg.DATASETS.TRAIN = "fashion_mnist_sample_train"
    dataset = build_dataset(cfg, cfg.DATASETS.TRAIN[0], "DATASETS.TRAIN")
    assert isinstance(dataset, ResidentImages)
    return dataset.images.repeat(10, 1, 1, 1), dataset.targets.long().repeat(10)


def write_arrays(folder: Path, size: int = 28) -> str:
    images, labels = _fashion_mnist()
    if size != 28:
        images, labels = interpolate(images[:12_800], size), labels[:12_800]
    path = folder / f"images{size}.npz"
    np.savez(path, images=images[:, 0].numpy(), labels=labels.numpy())
    return str(path)


def write_jpegs(folder: Path, distinct: int = 200, total: int = 40_000) -> str:
    """500×375 JPEGs of quality 90, with detail at every scale, as photos have."""
    generator = torch.Generator().manual_seed(0)
    paths = [folder / "jpegs" / f"class{index % 2}" / f"{index}.jpg" for index in range(total)]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if index >= distinct:
            os.link(paths[index % distinct], path)
            continue
        layers = [
            interpolate(
                torch.randn(1, 3, side, side, generator=generator), (375, 500), mode="bicubic"
            )
            * (60 / side**0.35)
            for side in (4, 16, 64, 256)
        ]
        pixels = (128 + torch.cat(layers).sum(0)).clamp(0, 255).byte()
        Image.fromarray(pixels.permute(1, 2, 0).numpy()).save(path, quality=90)
    return str(folder / "jpegs")


def write_masks(folder: Path, classes: int, count: int = 256) -> str:
    """The JPEGs in `images/`, and in `masks/` a PNG for each that divides it by brightness."""
    for name in "images", "masks":
        (folder / name).mkdir(parents=True)
    for path in Path(write_jpegs(folder, 16, count)).glob("*/*.jpg"):
        image = path.rename(folder / "images" / path.name)
        mask = Image.open(image).convert("L").point(lambda level: level * classes // 256)
        mask.save(folder / "masks" / f"{image.stem}.png", compress_level=1)
    return str(folder)


def write_texts(folder: Path) -> str:
    """Texts of 50,000 made-up words, and random models in the shapes of DistilGPT2 and MiniLM."""
    import tokenizers
    import transformers

    transformers.logging.disable_progress_bar()
    words = ["<pad>", "<end>", "<unk>", *(f"w{number}" for number in range(50_254))]
    numbers = {word: number for number, word in enumerate(words)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "<unk>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", eos_token="<end>", unk_token="<unk>"
    )
    decoder = transformers.GPT2Config(n_layer=6, bos_token_id=1, eos_token_id=1)
    encoder = transformers.BertConfig(
        vocab_size=len(words), hidden_size=384, num_hidden_layers=6, intermediate_size=1536
    )
    for name, model in {
        "gpt2": transformers.GPT2LMHeadModel(decoder),
        "bert": transformers.BertForSequenceClassification(encoder),
    }.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    generator = random.Random(0)
    texts = [
        " ".join(generator.choices(words[3:], k=generator.randint(5, 40))) for _ in range(2000)
    ]
    labelled = [f"{text},{'ab'[index % 2]}" for index, text in enumerate(texts)]
    files = {"corpus.txt": texts, "many.txt": texts, "few.txt": texts[:32]}
    for name, lines in (files | {"labelled.csv": ["text,label", *labelled]}).items():
        (folder / name).write_text("\n".join(lines) + "\n")
    return str(folder)
