"""The evaluator `coco`: average precision of boxes, masks and keypoints, and the worst misses."""

import itertools
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from toolkit.config import CfgNode
from toolkit.data import index_of
from toolkit.evaluation import EVALUATOR_REGISTRY, Evaluator
from toolkit.utils import UserError, comm, events, file_io, pictures, require

from .drawing import Mark, class_marks, draw
from .geometry import Objects, select, turned_back, turned_size
from .results import Entry, coco_entries
from .samples import AS_VIEWED, read_pixels, scaled, with_arrays, with_tensors

logger = logging.getLogger(__name__)

_Seen = list[tuple[Objects, Objects]]
_ByImage = list[list[Entry]]

# For each entry of a detection: pycocotools' name for it, and the prefix of its metrics.
_KINDS = {
    "boxes": ("bbox", ""),
    "masks": ("segm", "mask/"),
    "keypoints": ("keypoints", "keypoints/"),
}
_METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR")
_COCO_KEYPOINTS = 17
_SHOWN, _COLUMNS, _TILE = 9, 3, (480, 480)


def category_ids(dataset: Any, classes: Sequence[str]) -> list[int | None]:
    """The dataset's id for each of `classes`, or None where it has no such category.

    A dataset without ids of its own gets 1, 2, 3, ... in the order of `classes`.
    """
    own = index_of(dataset).fact("category_ids", None)
    return [own.get(name) if own else number for number, name in enumerate(classes, 1)]


@EVALUATOR_REGISTRY.register(name="coco")
class CocoEvaluator(Evaluator):
    """Scores detections by COCO's average precision, using pycocotools.

    The metrics are fractions from 0 to 1. `AP` is averaged over the IoU thresholds from 0.5 to
    0.95, and `AP50` and `AP75` use one threshold each. `APs`, `APm` and `APl` are for small, medium
    and large objects, `AR` is the average recall, and `AP/<class>` is for one class. A size or a
    class that has no true object is left out. If both the model and the data have masks or
    keypoints, they get the same metrics under `mask/` and `keypoints/`, and those choose the best
    weights.

    Args:
        cfg: the config, for the `DETECTION` keys.
        classes: the model's class names, in the order of its labels.
        dataset: the dataset that is scored, for its category ids and for drawing its images.
        dataset_name: the dataset's name in the log.
        output_dir: if given, the folder that receives `coco_results.json`, `coco_annotations.json`
            and, if the model made any mistake, `worst_misses.png`.

    Attributes:
        spec: how the images are read for drawing. The task sets it.

    Raises:
        UserError: if pycocotools is not installed.
    """

    best_metric = "AP"
    spec = AS_VIEWED

    def __init__(
        self,
        cfg: CfgNode,
        classes: Sequence[str],
        dataset: Any,
        dataset_name: str,
        output_dir: Path | None = None,
    ) -> None:
        require("pycocotools", extra="detection")
        self.dataset, self.name, self.output_dir = dataset, dataset_name, output_dir
        self.settings, self.classes, self.ids = (
            cfg.DETECTION,
            classes,
            category_ids(dataset, classes),
        )
        self.names = {i: name for i, name in zip(self.ids, classes, strict=True) if i is not None}
        metrics = [*_METRICS, *(f"AP/{name}" for name in classes)]
        self.higher_is_better = tuple(
            prefix + name for _, prefix in _KINDS.values() for name in metrics
        )

    def reset(self) -> None:
        self._seen: _Seen = []

    def process(self, inputs: Any, outputs: Any) -> None:
        """Store the detections of one batch.

        Args:
            inputs: an evaluation batch of the detection task: the images and their targets.
            outputs: for each image, a dict as `DetectionTask.detect` returns it.
        """
        has_id = torch.tensor([number is not None for number in self.ids])
        for target, found in zip(inputs[1], outputs, strict=True):
            found = select(found, has_id[found["labels"].cpu()])
            self._seen.append((target | {"views": None}, with_arrays(found)))

    def evaluate(self) -> dict[str, float]:
        """Gather the detections of all ranks and score them. Every rank must call this.

        Returns:
            The metrics and `num_samples` on the main process, and an empty dict on the others.

        Raises:
            UserError: if the dataset has no true object, or if keypoints are scored and
                `DETECTION.KEYPOINT_SIGMAS` does not fit them.
        """
        from .scoring import score  # It imports pycocotools, which is an extra.

        seen = [pair for shard in comm.all_gather(self._seen) for pair in shard]
        kinds = [key for key in _KINDS if all(key in each for pair in seen for each in pair)]
        self.best_metric = f"{_KINDS[kinds[-1]][1]}AP"
        if not (seen and comm.is_main_process()):
            return {}
        # pycocotools breaks ties between scores by the order of the images' ids.
        seen.sort(key=lambda pair: (isinstance(pair[0]["image_id"], str), pair[0]["image_id"]))
        seen = [(with_tensors(target), with_tensors(found)) for target, found in seen]
        truths = [self._entries(target, target) for target, _ in seen]
        results = [self._entries(target, found) for target, found in seen]
        for number, entry in enumerate(itertools.chain(*truths, *results), 1):
            entry["id"] = number
        limit = self.settings.MAX_DETECTIONS
        metrics: dict[str, float] = {}
        for key in kinds:
            kind, prefix = _KINDS[key]
            sigmas = self._sigmas(*seen[0]) if key == "keypoints" else ()
            own, matches = score(truths, results, kind, self.names, limit, sigmas)
            # A few batches before training may well have no object.
            if not own and len(seen) == len(self.dataset):
                raise UserError(f"{self.name} has no {key} to score. Use `toolkit predict` on it.")
            metrics |= {prefix + name: value for name, value in ({"AP": 0.0} | own).items()}
        if self.output_dir:
            if crowded := sum(len(objects) > limit for objects in truths):
                logger.info(
                    "%s: %d images have more objects than DETECTION.MAX_DETECTIONS, so AP cannot "
                    "reach 1.",
                    self.name,
                    crowded,
                )
            self._write_files([target for target, _ in seen], truths, results, self.output_dir)
            if tiles := self._worst_misses(seen, truths, results, matches):
                sheet = pictures.grid(tiles, _COLUMNS, background=255)
                pictures.write_png(self.output_dir / "worst_misses.png", sheet)
                events.log(f"{self.name}/worst_misses", sheet, kind="image")
        return metrics | {"num_samples": len(seen)}

    def _entries(self, target: Objects, objects: Objects) -> list[Entry]:
        """The objects of one image, on the pixels to which the dataset's own file refers."""
        as_labelled = turned_back(objects, target.get("turn", 1), target["size"])
        return coco_entries(target["image_id"], as_labelled, self.ids)

    def _sigmas(self, target: Objects, found: Objects) -> list[float]:
        count, sigmas = found["keypoints"].shape[1], list(self.settings.KEYPOINT_SIGMAS)
        if target["keypoints"].shape[1] != count:
            raise UserError(f"{self.name} does not have the {count} keypoints of the model.")
        if len(sigmas) not in (1, count) and (sigmas or count != _COCO_KEYPOINTS):
            raise UserError(
                f"Keypoint AP needs a tolerance for each of the {count} keypoints. Set "
                "DETECTION.KEYPOINT_SIGMAS to a list of them, or to one for all, such as 0.05."
            )
        return sigmas * count if len(sigmas) == 1 else sigmas

    def _write_files(
        self, targets: list[Objects], truths: _ByImage, results: _ByImage, folder: Path
    ) -> None:
        images = []
        for target in targets:
            height, width = turned_size(target["size"], target.get("turn", 1))
            named = {"file_name": str(target["path"])} if "path" in target else {}
            images.append({"id": target["image_id"], **named, "height": height, "width": width})
        annotations = {
            "info": {},
            "images": images,
            "categories": [{"id": number, "name": name} for number, name in self.names.items()],
            "annotations": list(itertools.chain(*truths)),
        }
        file_io.write_text(folder / "coco_annotations.json", json.dumps(annotations))
        unnumbered = [{k: e[k] for k in e if k != "id"} for e in itertools.chain(*results)]
        file_io.write_text(folder / "coco_results.json", json.dumps(unnumbered))

    def _worst_misses(
        self, seen: _Seen, truths: _ByImage, results: _ByImage, matches: dict[int, int]
    ) -> list[Tensor]:
        """Draw the images with the most missed objects (red) and false detections (blue)."""
        min_score, outcomes = self.settings.DRAW_THRESHOLD, []
        for (target, found), own_truths, own_results in zip(seen, truths, results, strict=True):
            marks = class_marks(found, self.classes, min_score)
            partners = [matches.get(own_results[mark.row]["id"]) for mark in marks]
            pairs = list(zip(marks, partners, strict=True))
            right = [Mark(found, mark.row, "", "green") for mark, partner in pairs if partner]
            false = [mark._replace(colour="blue") for mark, partner in pairs if partner == 0]
            missed = [
                mark._replace(colour="red")
                for mark, truth in zip(class_marks(target, self.classes), own_truths, strict=True)
                if truth["id"] in matches and truth["id"] not in partners
            ]
            if missed or false:
                title = f"{len(missed)} missed, {len(false)} false"
                outcomes.append((len(missed + false), target, right + false + missed, title))
        tiles = []
        for _, target, marks, title in sorted(outcomes, key=lambda each: -each[0])[:_SHOWN]:
            pixels = scaled(read_pixels(self.dataset[target["index"]][0], self.spec), _TILE)
            name = os.path.basename(target.get("path", str(target["image_id"])))
            tiles.append(draw(pixels, marks, target["size"], f"{title}: {name}"))
        return tiles
