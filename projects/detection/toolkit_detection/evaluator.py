"""COCO's average precision, by pycocotools."""

import contextlib
import io
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from toolkit.config import CfgNode
from toolkit.evaluation import EVALUATOR_REGISTRY, Evaluator
from toolkit.utils import CAVEAT, comm, events, file_io, pictures, require

from .data.classes import category_ids
from .data.orientation import swaps_sides, to_stored
from .misses import draw_worst_misses
from .results import coco_results, to_bbox

logger = logging.getLogger(__name__)

Entry = dict[str, Any]


@EVALUATOR_REGISTRY.register(name="coco")
class CocoEvaluator(Evaluator):
    """Scores detections by COCO's average precision, using pycocotools.

    The metrics are fractions from 0 to 1. `AP` is averaged over the IoU thresholds from 0.5 to
    0.95, and `AP50` and `AP75` use one threshold each. `APs`, `APm` and `APl` are for small, medium
    and large objects, `AR` is the average recall, and `AP/<class>` is for one class. A size or a
    class that has no true box is left out of the results.

    Args:
        cfg: the config, for `DETECTION.MAX_DETECTIONS` and `DETECTION.DRAW_THRESHOLD`.
        classes: the model's class names, in the order of its labels.
        dataset: the dataset that is scored, for its category ids and for drawing its images.
        dataset_name: the dataset's name in the log.
        output_dir: if given, the folder that receives `coco_results.json`, `coco_annotations.json`
            and, if the model made any mistake, `worst_misses.png`.

    Raises:
        UserError: if pycocotools is not installed.
    """

    best_metric = "AP"
    higher_is_better = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR")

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
        self.limit, self.shown_from = cfg.DETECTION.MAX_DETECTIONS, cfg.DETECTION.DRAW_THRESHOLD
        self.classes, self.ids = classes, category_ids(dataset, classes)
        self.names = {i: name for i, name in zip(self.ids, classes, strict=True) if i is not None}

    def reset(self) -> None:
        self._seen: list[tuple[Entry, Entry]] = []

    def process(self, inputs: Any, outputs: Any) -> None:
        """Store the detections of one batch.

        Args:
            inputs: an evaluation batch of the detection task: the images and their targets.
            outputs: for each image, a dict of `boxes` (N, 4), `scores` (N,) and `labels` (N,).
        """
        for target, found in zip(inputs[1], outputs, strict=True):
            self._seen.append((target, {key: value.cpu().numpy() for key, value in found.items()}))

    def evaluate(self) -> dict[str, float]:
        """Gather the detections of all ranks and score them. Every rank must call this.

        Returns:
            The metrics and `num_samples` on the main process, and an empty dict on the others.
        """
        seen = [
            (target, {key: torch.from_numpy(value) for key, value in found.items()})
            for shard in comm.all_gather(self._seen)
            for target, found in shard
        ]
        if not comm.is_main_process():
            return {}
        # pycocotools breaks ties between scores by the order of the images' ids.
        seen.sort(key=lambda pair: (isinstance(id_ := pair[0]["image_id"], str), id_))
        truths = [self._annotations(target) for target, _ in seen]
        results = [self._results(target, found) for target, found in seen]
        scoring = self._score(truths, results)
        if self.output_dir:
            if not any(truths):
                logger.warning("%s has no boxes, so AP means nothing.", self.name, extra=CAVEAT)
            self._write_files([target for target, _ in seen], truths, results, self.output_dir)
            sheet = draw_worst_misses(self.dataset, seen, self.classes, self.shown_from)
            if sheet is not None:
                pictures.write_png(self.output_dir / "worst_misses.png", sheet)
                events.log(f"{self.name}/worst_misses", sheet, kind="image")
        return self._metrics(scoring) | {"num_samples": len(seen)}

    def _annotations(self, target: Entry) -> list[Entry]:
        """An image's COCO annotations. Difficult objects become crowds, which AP ignores."""
        corners = torch.tensor(target["boxes"], dtype=torch.float64).view(-1, 4)
        boxes = map(to_bbox, to_stored(corners, target.get("turn", 1), target["size"]).tolist())
        return [
            {
                "image_id": target["image_id"],
                "category_id": self.ids[target["labels"][row]],
                "bbox": bbox,
                "area": target["area"][row] if "area" in target else bbox[2] * bbox[3],
                "iscrowd": int(target["iscrowd"][row] or target["difficult"][row]),
            }
            for row, bbox in enumerate(boxes)
        ]

    def _results(self, target: Entry, found: Entry) -> list[Entry]:
        boxes = to_stored(found["boxes"], target.get("turn", 1), target["size"])
        return coco_results(target["image_id"], found | {"boxes": boxes}, self.ids)

    def _score(self, truths: list[list[Entry]], results: list[list[Entry]]) -> Any:
        from pycocotools.cocoeval import COCOeval

        if crowded := sum(len(objects) > self.limit for objects in truths):
            logger.warning(
                "%s: %d images have more objects than the %d detections that are kept, so AP "
                "cannot reach 1. Raise DETECTION.MAX_DETECTIONS.",
                *(self.name, crowded, self.limit),
                extra=CAVEAT,
            )
        with contextlib.redirect_stdout(io.StringIO()):
            scoring = COCOeval(self._indexed(truths), self._indexed(results), "bbox")
            scoring.params.maxDets = [self.limit]
            scoring.evaluate()
            scoring.accumulate()
        return scoring

    def _indexed(self, by_image: list[list[Entry]]) -> Any:
        """A pycocotools index. Images are renumbered, because joined datasets may repeat ids."""
        from pycocotools.coco import COCO

        entries = [
            {"area": entry["bbox"][2] * entry["bbox"][3], **entry, "image_id": place}
            for place, own in enumerate(by_image)
            for entry in own
        ]
        index = COCO()
        index.dataset = self._coco_file([{"id": place} for place in range(len(by_image))], entries)
        index.createIndex()
        return index

    def _coco_file(self, images: list[Entry], annotations: list[Entry]) -> Entry:
        return {
            "info": {},
            "images": images,
            "categories": [{"id": number, "name": name} for number, name in self.names.items()],
            # Count from 1, because pycocotools uses the id 0 to mean "no match".
            "annotations": [entry | {"id": number} for number, entry in enumerate(annotations, 1)],
        }

    def _metrics(self, scoring: Any) -> dict[str, float]:
        # The axes of the precision are IoU, recall, class and size. An entry is -1 if its class and
        # size have no true box.
        precision, recall = scoring.eval["precision"][..., 0], scoring.eval["recall"][..., 0]
        overall, overlaps = precision[..., 0], scoring.params.iouThrs
        parts = {
            "AP": overall,
            "AP50": overall[np.isclose(overlaps, 0.5)],
            "AP75": overall[np.isclose(overlaps, 0.75)],
            **{f"AP{size}": precision[..., axis] for axis, size in enumerate("sml", 1)},
            "AR": recall[..., 0],
        }
        for axis, category in enumerate(scoring.params.catIds):
            parts[f"AP/{self.names[category]}"] = overall[..., axis]
        defined = {name: part[part >= 0] for name, part in parts.items()}
        return {"AP": 0.0} | {
            name: float(part.mean()) for name, part in defined.items() if len(part)
        }

    def _write_files(
        self, targets: list[Entry], truths: list[list[Entry]], results: list[list[Entry]], to: Path
    ) -> None:
        images = []
        for target in targets:
            height, width = target["size"][:: -1 if swaps_sides(target.get("turn", 1)) else 1]
            named = {"file_name": str(target["path"])} if "path" in target else {}
            images.append({"id": target["image_id"], **named, "height": height, "width": width})
        annotations = self._coco_file(images, [entry for own in truths for entry in own])
        file_io.write_text(to / "coco_annotations.json", json.dumps(annotations))
        file_io.write_text(to / "coco_results.json", json.dumps([e for r in results for e in r]))
