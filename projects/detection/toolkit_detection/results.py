"""Objects and detections in the form of COCO's files."""

from collections.abc import Sequence
from typing import Any

from .geometry import Objects

Entry = dict[str, Any]


def coco_entries(image_id: int | str, objects: Objects, ids: Sequence[int | None]) -> list[Entry]:
    """A COCO result for each detection, or an annotation for each true object.

    `ids` holds the category id of each label.
    """
    entries = []
    labels = objects["labels"].tolist()
    for row, (left, top, right, bottom) in enumerate(objects["boxes"].tolist()):
        bbox = [left, top, right - left, bottom - top]
        entry = {"image_id": image_id, "category_id": ids[labels[row]], "bbox": bbox}
        if "masks" in objects:
            entry["segmentation"] = objects["masks"][row]
        if "keypoints" in objects:
            points = objects["keypoints"][row].flatten().tolist()
            entry["keypoints"] = [round(value, 6) for value in points]
            entry["num_keypoints"] = sum(visibility > 0 for visibility in points[2::3])
        if "scores" in objects:
            entry["bbox"] = [round(value, 3) for value in bbox]
            entry["score"] = round(objects["scores"][row].item(), 6)
        else:
            entry["area"] = objects["area"][row].item() if "area" in objects else bbox[2] * bbox[3]
            entry |= {flag: int(objects[flag][row]) for flag in ("iscrowd", "difficult")}
        entries.append(entry)
    return entries
