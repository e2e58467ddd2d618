"""A classifier's per-sample results, and the metrics and files that are made from them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from toolkit.evaluation.confusion_picture import confusion_picture
from toolkit.utils.csv_text import csv_row
from toolkit.utils.file_io import atomic_write, write_text
from toolkit.utils.pictures import captioned_grid, write_png


class Mistake(NamedTuple):
    sample: int
    confidence: float
    picture: Image.Image


@dataclass
class Predictions:
    """Each array has one entry per sample, in the dataset's order."""

    classes: list[str]
    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray
    loss: np.ndarray
    in_top5: np.ndarray
    logits: np.ndarray | None = None

    def per_class(self) -> dict[str, np.ndarray]:
        """Counts and ratios for each class. A ratio without a denominator is NaN."""
        hits = self.labels[self.labels == self.predicted]
        samples, chosen, correct = (
            np.bincount(values, minlength=len(self.classes))
            for values in (self.labels, self.predicted, hits)
        )
        with np.errstate(invalid="ignore"):
            return {
                "samples": samples,
                "correct": correct,
                "accuracy": correct / samples,
                "precision": correct / chosen,
                "f1": 2 * correct / (samples + chosen),
            }

    def metrics(self) -> dict[str, float]:
        per_class = self.per_class()
        top5 = {"top5_accuracy": float(self.in_top5.mean())} if len(self.classes) > 5 else {}
        return {
            "accuracy": float((self.labels == self.predicted).mean()),
            **top5,
            "balanced_accuracy": float(np.nanmean(per_class["accuracy"])),
            "macro_f1": float(np.nanmean(per_class["f1"])),
            "loss": float(self.loss.mean(dtype=np.float64)),
            "num_samples": len(self.labels),
        }


def write_report(
    folder: Path, results: Predictions, mistakes: Sequence[Mistake], paths: Sequence[str] | None
) -> None:
    """Write the tables and pictures, and remove any of an earlier report that this one lacks."""
    names, per_class = results.classes, results.per_class()
    _write_csv(folder / "per_class.csv", {"class": names, **per_class})
    _write_csv(folder / "predictions.csv", _sample_columns(results, paths))

    pairs, counts = np.unique([results.labels, results.predicted], axis=1, return_counts=True)
    true, predicted = ([names[index] for index in row] for row in pairs)
    _write_csv(
        folder / "confusion_matrix.csv", {"label": true, "predicted": predicted, "count": counts}
    )

    drawn = [_for_picture(name, number) for number, name in enumerate(names)]
    write_png(folder / "confusion_matrix.png", confusion_picture(pairs, counts, drawn))

    if mistakes:
        captions = [_caption(results, drawn, mistake) for mistake in mistakes]
        write_png(folder / "mistakes.png", captioned_grid([m.picture for m in mistakes], captions))
    else:
        (folder / "mistakes.png").unlink(missing_ok=True)
    if results.logits is not None:
        with atomic_write(folder / "logits.npz") as file:
            np.savez(file, logits=results.logits, labels=results.labels, classes=np.array(names))


def csv_line(cells: Iterable[Any]) -> str:
    """One row of a report: numbers to six digits, and NaN as an empty cell."""
    return csv_row(map(_cell, cells))


def _cell(value: Any) -> Any:
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else f"{value:.6g}"
    return value


def _sample_columns(results: Predictions, paths: Sequence[str] | None) -> dict[str, Any]:
    indices = range(len(results.labels))
    return {
        "index": indices,
        **({} if paths is None else {"path": (str(paths[index]) for index in indices)}),
        "label": (results.classes[label] for label in results.labels),
        "predicted": (results.classes[label] for label in results.predicted),
        "probability": results.confidence,
        "label_probability": np.exp(-results.loss),
        "correct": (results.labels == results.predicted).astype(int),
    }


def _for_picture(name: str, number: int) -> str:
    """The font may lack scripts beyond the European ones, so such a name gets its number too."""
    return f"#{number} {name}" if any(letter > "\u052f" for letter in name) else name


def _caption(results: Predictions, names: Sequence[str], mistake: Mistake) -> list[str]:
    index = mistake.sample
    return [
        f"{mistake.confidence:.0%} {names[results.predicted[index]]}",
        f"label: {names[results.labels[index]]}",
        f"index {index}",
    ]


def _write_csv(path: Path, columns: dict[str, Any]) -> None:
    rows = zip(*columns.values(), strict=True)
    write_text(path, csv_line(columns) + "".join(map(csv_line, rows)))
