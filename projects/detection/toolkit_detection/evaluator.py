"""The evaluator `coco`: average precision of boxes, masks and keypoints, and the worst misses."""

import json
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from toolkit.config import CfgNode
from toolkit.data import index_of
from toolkit.evaluation import EVALUATOR_REGISTRY, Evaluator
from toolkit.utils import Metrics, UserError, comm, events, file_io, logger, pictures, require

from .drawing import draw
from .geometry import Objects, select, turned_back, turned_size
from .results import coco_entries
from .samples import Batch, read_pixels, scaled, with_arrays, with_tensors

_Seen = list[tuple[Objects, Objects]]

# For each entry of a detection: pycocotools' name for it, and the prefix of its metrics.
_KINDS = {
    "boxes": ("bbox", ""),
    "masks": ("segm", "mask/"),
    "keypoints": ("keypoints", "keypoints/"),
}
_COCO_KEYPOINTS = 17
_SHOWN = 9
_TILE = (480, 480)


def category_ids(dataset: object, classes: Sequence[str]) -> list[int | None]:
    """The dataset's id for each of `classes`, or None where it has no such category.

    A dataset without ids of its own gets 1, 2, 3, ... in the order of `classes`.
    """
    own = index_of(dataset).fact("category_ids")
    return [own.get(name) if own else number for number, name in enumerate(classes, 1)]


@EVALUATOR_REGISTRY.register("coco")
@dataclass(eq=False)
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

    Raises:
        UserError: if pycocotools is not installed.
    """

    cfg: CfgNode
    classes: Sequence[str]
    dataset: Any
    dataset_name: str
    output_dir: Path | None = None

    def __post_init__(self) -> None:
        require("pycocotools", extra="detection")
        self.ids = category_ids(self.dataset, self.classes)
        self.names = {
            i: name for i, name in zip(self.ids, self.classes, strict=True) if i is not None
        }
        metrics = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR"]
        metrics += [f"AP/{name}" for name in self.classes]
        self.higher_is_better = tuple(
            prefix + name for _, prefix in _KINDS.values() for name in metrics
        )

    def reset(self) -> None:
        self._seen: _Seen = []

    def process(self, inputs: Batch, outputs: list[Objects]) -> None:
        """Store the detections of one batch.

        Args:
            inputs: an evaluation batch of the detection task: the images and their targets.
            outputs: for each image, a dict as `DetectionTask.detect` returns it.
        """
        for target, found in zip(inputs[1], outputs, strict=True):
            found = select(found, [self.ids[k] is not None for k in found["labels"].tolist()])
            self._seen.append(
                (target | {"views": None}, with_arrays(found) | {"size": target["size"]})
            )

    def evaluate(self) -> Metrics:
        """Gather the detections of all ranks and score them. Every rank must call this.

        Returns:
            The metrics and `num_samples` on the main process, and an empty dict on the others.

        Raises:
            UserError: if the dataset has no true object, or if keypoints are scored and
                `DETECTION.KEYPOINT_SIGMAS` does not fit them.
        """
        from .scoring import score  # It imports pycocotools, which is an extra.

        seen = comm.all_gather_items(self._seen)
        kinds = [key for key in _KINDS if all(key in each for each in chain(*seen))]
        self.best_metric = f"{_KINDS[kinds[-1]][1]}AP"
        if not (seen and comm.is_main_process()):
            return {}
        # pycocotools breaks ties between scores by the order of the images' ids.
        seen.sort(key=lambda pair: (isinstance(pair[0]["image_id"], str), pair[0]["image_id"]))
        seen = [(with_tensors(target), with_tensors(found)) for target, found in seen]
        images = []
        for target, found in seen:
            # The entries are on the pixels to which the dataset's own file refers.
            image_id = target["image_id"]
            turn = target.get("turn", 1)
            size = target["size"]
            for each in target, found:
                each["entries"] = coco_entries(image_id, turned_back(each, turn, size), self.ids)
            height, width = turned_size(size, turn)
            images.append(
                {"id": image_id, "file_name": str(target["path"]), "height": height, "width": width}
            )
        truths, results = ([each["entries"] for each in side] for side in zip(*seen, strict=True))
        limit = self.cfg.DETECTION.MAX_DETECTIONS
        metrics: Metrics = {}
        for key in kinds:
            kind, prefix = _KINDS[key]
            sigmas = self._sigmas(*seen[0]) if key == "keypoints" else ()
            with redirect_stdout(None):  # pycocotools prints its progress.
                own, matches = score(truths, results, kind, self.names, limit, sigmas)
            # A few batches before training may well have no object.
            if not own and len(seen) == len(self.dataset):
                raise UserError(
                    f"{self.dataset_name} has no {key} to score. Use `toolkit predict` on it."
                )
            metrics |= {prefix + name: value for name, value in ({"AP": 0.0} | own).items()}
        if self.output_dir:
            if crowded := sum(len(objects) > limit for objects in truths):
                logger.info(
                    f"{self.dataset_name}: {crowded} images have more objects than "
                    "DETECTION.MAX_DETECTIONS, so AP cannot reach 1."
                )
            annotations = {
                "info": {},
                "images": images,
                "categories": [{"id": number, "name": name} for number, name in self.names.items()],
                "annotations": [entry | {"id": n} for n, entry in enumerate(chain(*truths), 1)],
            }
            for name, content in ("annotations", annotations), ("results", list(chain(*results))):
                file_io.write_text(self.output_dir / f"coco_{name}.json", json.dumps(content))
            self._draw_worst(seen, matches, self.output_dir / "worst_misses.png")
        return metrics | {"num_samples": len(seen)}

    def _sigmas(self, target: Objects, found: Objects) -> Sequence[float]:
        count = found["keypoints"].shape[1]
        sigmas = self.cfg.DETECTION.KEYPOINT_SIGMAS
        if target["keypoints"].shape[1] != count:
            raise UserError(f"{self.dataset_name} lacks the {count} keypoints of the model.")
        if len(sigmas) == 1:
            return sigmas * count
        if (len(sigmas) or _COCO_KEYPOINTS) != count:
            raise UserError(
                f"Keypoint AP needs a tolerance for each of the {count} keypoints. Set "
                "DETECTION.KEYPOINT_SIGMAS to a list of them, or to one for all, such as 0.05."
            )
        return sigmas

    def _draw_worst(self, seen: _Seen, matches: dict[int, int], path: Path) -> None:
        """Draw the images with the most missed objects (red) and false detections (blue)."""
        threshold = self.cfg.DETECTION.DRAW_THRESHOLD
        outcomes = []
        tiles = []
        for target, found in seen:
            found = select(found, found["scores"] >= threshold)
            partners = [matches.get(id(entry)) for entry in found["entries"]]
            missed = [
                id(each) in matches and id(each) not in partners for each in target["entries"]
            ]
            if mistakes := sum(missed) + partners.count(0):
                outcomes.append((mistakes, select(target, missed), found, partners))
        for _, target, found, partners in sorted(outcomes, key=lambda each: -each[0])[:_SHOWN]:
            name = Path(target["path"]).name
            title = f"{len(target['boxes'])} missed, {partners.count(0)} false: {name}"
            tile = scaled(read_pixels(self.dataset[target["index"]][0], target["spec"]), _TILE)
            tile = draw(tile, select(found, list(map(bool, partners))), (), "green")
            tile = draw(tile, select(found, [each == 0 for each in partners]), self.classes, "blue")
            tiles.append(draw(tile, target, self.classes, "red", title))
        if tiles:
            sheet = pictures.grid(tiles, columns=3, background=255)
            pictures.write_png(path, sheet)
            events.log(f"{self.dataset_name}/worst_misses", sheet, "image")
