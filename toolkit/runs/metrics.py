"""`metrics.json`, which may have any length, and so is read a row at a time from either end."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from mmap import MAP_PRIVATE, PROT_READ, mmap
from pathlib import Path

from .status import Record

METRICS = "metrics.json"

_LOWER = """
    loss error error_rate perplexity ppl nll bpc bpd brier ece regret l1 l2 mse rmse mae mape smape
    msle rmsle wer cer ter eer epe fid kid lpips kl hausdorff chamfer logloss log_loss cross_entropy
    l1_loss mse_loss mean_squared_error mean_absolute_error root_mean_squared_error
"""
_HIGHER = """
    accuracy acc top1 top5 top1_accuracy top5_accuracy balanced_accuracy precision recall f1
    macro_f1 micro_f1 f1_score auc auroc roc_auc roc_auc_score ap map mean_ap ap50 ap75 iou miou
    mean_iou dice psnr ssim bleu rouge r2 r2_score mcc kappa pearson spearman ndcg mrr reward
    exact_match
"""


def known_direction(metric: str) -> bool | None:
    """Return whether a lower value is better, if the metric's whole name is a well-known one."""
    if metric.startswith("loss/"):  # One term of a loss.
        return True
    name = re.sub(r".*/|^(val|test)_|_\d+$", "", metric.lower())
    if name in _LOWER.split():
        return True
    return False if name in _HIGHER.split() else None


def to_json(value: object, indent: int | None = None) -> str:
    """Return strict JSON, with null in place of NaN and infinity."""
    return json.dumps(_finite(value), indent=indent)


def _finite(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_rows(folder: Path) -> list[Record]:
    """Return the rows of a run's `metrics.json`, except any that a kill cut short.

    Args:
        folder: the run's folder.
    """
    return list(rows_of(folder / METRICS))


def _parsed(line: bytes) -> Record | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and "iteration" in row else None


def rows_of(path: Path) -> Iterator[Record]:
    """Yield the rows in order, skipping any that a kill cut short. A missing file has no rows."""
    if path.exists():
        with path.open("rb") as file:
            yield from filter(None, map(_parsed, file))


def rows_from_end(path: Path) -> Iterator[tuple[Record, int]]:
    """Yield the rows from last to first, each with the byte offset of the end of its text."""
    end = path.stat().st_size if path.exists() else 0
    if end:
        with path.open("rb") as file, mmap(file.fileno(), 0, MAP_PRIVATE, PROT_READ) as data:
            while end > 0:
                start = data.rfind(b"\n", 0, end)
                if row := _parsed(data[start + 1 : end]):
                    yield row, end
                end = start
