"""COCO's average precision by pycocotools, at a cost that does not grow with images × classes."""

import collections
import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from .results import Entry

_STANDARD_LIMIT = 100


class _Scorer(COCOeval):
    """Adds Pascal VOC's rule: a detection that matches a `difficult` object does not count.

    Such an object is matched as a crowd is, by any number of detections. Its overlaps are the usual
    IoU, however, where a crowd would absorb every detection that lies inside it.
    """

    def evaluateImg(self, image: int, category: int, *limits: Any) -> Any:
        # pycocotools computes all overlaps before it first calls this method.
        for truth in self.cocoGt.imgToAnns[image]:
            if truth["difficult"]:
                truth["iscrowd"] = truth["ignore"] = 1
        return super().evaluateImg(image, category, *limits)


def score(
    truths: Sequence[list[Entry]],
    results: Sequence[list[Entry]],
    kind: str,
    names: dict[int, str],
    limit: int,
    sigmas: Sequence[float] = (),
) -> tuple[dict[str, float], dict[int, int]]:
    """Score the detections of each image against its true objects.

    Each class is scored alone, on the images in which it is present or detected.

    Args:
        truths: the COCO annotations of each image, with distinct ids from 1.
        results: the COCO results of each image, with distinct ids from 1 that no truth has.
        kind: pycocotools' `bbox`, `segm` or `keypoints`.
        names: the class names by category id.
        limit: the most detections to score in an image. For keypoints, COCO's 100 means its 20.
        sigmas: the tolerance of each keypoint. The default is COCO's.

    Returns:
        The metrics, and the matches at an IoU of 0.5. The matches map the id of each object and
        detection that counts to the id of its partner, or to 0 if it has none.
    """
    by_class: dict[int, tuple[list[Entry], list[Entry]]] = collections.defaultdict(lambda: ([], []))
    for side, images in enumerate((truths, results)):
        for place, entries in enumerate(images):
            for entry in entries:
                # Joined datasets may repeat an image's id, so its place stands for it.
                standard = {"area": entry["bbox"][2] * entry["bbox"][3], **entry, "image_id": place}
                by_class[entry["category_id"]][side].append(standard)
    parts: dict[str, list[float]] = collections.defaultdict(list)
    matches: dict[int, int] = {}
    for category, name in names.items():
        own = by_class[category]
        matches |= {entry["id"]: 0 for entry in own[1] if not own[0]}
        if not own[0]:
            continue
        scorer = _run(*own, kind, limit, sigmas)
        # The axes are IoU, recall and size. An entry is -1 if its size has no true object.
        precision, recall = scorer.eval["precision"][:, :, 0, :, 0], scorer.eval["recall"]
        sizes = enumerate(scorer.params.areaRngLbl[1:], 1)
        values = {"AP": precision[..., 0], "AP50": precision[0, :, 0], "AP75": precision[5, :, 0]}
        values |= {f"AP{size[0]}": precision[..., axis] for axis, size in sizes}
        values |= {"AR": recall[:, 0, 0], f"AP/{name}": precision[..., 0]}
        for metric, value in values.items():
            parts[metric] += [value.mean()] if value.min() >= 0 else []
        for image in scorer.evalImgs[: len(scorer.params.imgIds)]:
            for of, ignored in ("gt", image["gtIgnore"]), ("dt", image["dtIgnore"][0]):
                rows = zip(image[f"{of}Ids"], image[f"{of}Matches"][0], ignored, strict=True)
                matches |= {own_id: int(other) for own_id, other, skip in rows if not skip}
    return {metric: float(np.mean(means)) for metric, means in parts.items() if means}, matches


def _run(
    truths: list[Entry], results: list[Entry], kind: str, limit: int, sigmas: Sequence[float]
) -> _Scorer:
    places = {entry["image_id"] for entry in truths + results}
    shared = {
        "images": [{"id": place, "height": 0, "width": 0} for place in places],
        "categories": [{"id": truths[0]["category_id"]}],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        indexes = COCO(), COCO()
        for index, entries in zip(indexes, (truths, results), strict=True):
            index.dataset = shared | {"annotations": entries}
            index.createIndex()
        scorer = _Scorer(*indexes, kind)
        is_standard = limit == _STANDARD_LIMIT
        scorer.params.maxDets = scorer.params.maxDets[-1:] if is_standard else [limit]
        if sigmas:
            scorer.params.kpt_oks_sigmas = np.array(sigmas)
        scorer.evaluate()
        scorer.accumulate()
    return scorer
