"""The datasets of the recipes."""

import hashlib
import random
from pathlib import Path

from toolkit.config import CfgNode
from toolkit.data import DATASET_REGISTRY, datasets_root, download_files
from toolkit.utils import file_io

from .sources import Source

_GITHUB = "https://raw.githubusercontent.com"
_BANKING = f"{_GITHUB}/PolyAI-LDN/task-specific-datasets/master/banking_data"
# Each file's place under DATASETS.ROOT, its publisher's address, and its checksum.
_FILES = {
    "shakespeare.txt": (
        f"{_GITHUB}/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
        "sha256=86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
    ),
    "banking77/train.csv": (
        f"{_BANKING}/train.csv",
        "sha256=b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b",
    ),
    "banking77/test.csv": (
        f"{_BANKING}/test.csv",
        "sha256=d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d",
    ),
}


def _standard_file(cfg: CfgNode, name: str) -> Path:
    url, checksum = _FILES[name]
    download_files(cfg, datasets_root(cfg), {name: (checksum, [url])})
    return datasets_root(cfg) / name


def _shakespeare(cfg: CfgNode, split: str) -> Source:
    text = file_io.read_text(_standard_file(cfg, "shakespeare.txt"))
    cut = int(0.9 * len(text))
    part = text[:cut] if split == "train" else text[cut:]
    return Source(f"shakespeare_{split}", hashlib.sha256(part.encode()).hexdigest(), text=part)


@DATASET_REGISTRY.register()
def shakespeare_train(cfg: CfgNode) -> Source:
    """The first 90% of Tiny Shakespeare, as collected by Andrej Karpathy.

    The text is read from `shakespeare.txt` under `DATASETS.ROOT`, or else downloaded.

    Raises:
        UserError: If the file is missing and cannot be downloaded.
    """
    return _shakespeare(cfg, "train")


@DATASET_REGISTRY.register()
def shakespeare_val(cfg: CfgNode) -> Source:
    """The last 10% of Tiny Shakespeare.

    The file is found as for `shakespeare_train`.
    """
    return _shakespeare(cfg, "val")


@DATASET_REGISTRY.register()
def banking77_train(cfg: CfgNode) -> Path:
    """10,003 questions to a bank, in 77 intents (Casanueva et al., 2020; CC BY 4.0).

    The questions are read from `banking77/train.csv` under `DATASETS.ROOT`, or else downloaded.

    Raises:
        UserError: If the file is missing and cannot be downloaded.
    """
    return _standard_file(cfg, "banking77/train.csv")


@DATASET_REGISTRY.register()
def banking77_test(cfg: CfgNode) -> Path:
    """The 3,080 test questions of Banking77.

    The file `banking77/test.csv` is found as for `banking77_train`.
    """
    return _standard_file(cfg, "banking77/test.csv")


@DATASET_REGISTRY.register()
def spelt_numbers(count: int = 400, seed: int = 0) -> list[dict[str, str]]:
    """Made-up pairs of uneven length, such as the prompt `42=` and the response `four two`.

    Args:
        count: The number of pairs.
        seed: The seed from which the numbers are drawn.

    Returns:
        A list of dicts, each with a `prompt` and a `response`.
    """
    words = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    generator = random.Random(seed)
    numbers = (str(generator.randrange(10 ** generator.randint(1, 3))) for _ in range(count))
    return [
        {"prompt": f"{number}=", "response": " ".join(words[int(digit)] for digit in number)}
        for number in numbers
    ]
