"""`metrics.json`, which may have any length, and so is read a row at a time from either end."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

METRICS = "metrics.json"

Row = dict[str, Any]

_BLOCK_BYTES = 1 << 16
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


def to_json(value: Any, indent: int | None = None) -> str:
    """Return strict JSON, with null in place of NaN and infinity."""

    def strict(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: strict(inner) for key, inner in item.items()}
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(strict(value), indent=indent)


def read_rows(folder: Path) -> list[Row]:
    """Return the rows of a run's `metrics.json`, except any that a kill cut short.

    Args:
        folder: the run's folder.
    """
    return list(rows_of(folder / METRICS))


def _parsed(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and "iteration" in row else None


def rows_of(path: Path) -> Iterator[Row]:
    """Yield the rows in order, skipping any that a kill cut short. A missing file has no rows."""
    if path.exists():
        with path.open("rb") as file:
            yield from filter(None, map(_parsed, file))


def rows_from_end(path: Path) -> Iterator[tuple[Row, int]]:
    """Yield the rows from last to first, each with the byte offset of the end of its text."""
    if not path.exists():
        return
    with path.open("rb") as file:
        end = start = file.seek(0, os.SEEK_END)
        partial = b""
        while start:
            size = min(start, max(_BLOCK_BYTES, len(partial)))
            start = file.seek(start - size)
            lines = (file.read(size) + partial).split(b"\n")
            partial = lines.pop(0) if start else b""
            for line in reversed(lines):
                if row := _parsed(line):
                    yield row, end
                end -= len(line) + 1
