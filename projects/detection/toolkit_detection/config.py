"""The `DETECTION` keys."""

from toolkit.config import CfgNode


def add_config(cfg: CfgNode) -> None:
    cfg.DETECTION = CfgNode()
    define = cfg.DETECTION.define
    share = {"minimum": 0, "maximum": 1, "may_change": True}
    define("SCORE_THRESHOLD", 0.05, "Detections with a lower score are dropped.", **share)
    define(
        "NMS_THRESHOLD",
        0.5,
        "Two detections of one class that overlap by more than this IoU are taken for one object.",
        **share,
    )
    define(
        "MAX_DETECTIONS",
        100,
        "The detections that are kept and scored for each image. COCO's rule is 100.",
        minimum=1,
        may_change=True,
    )
    define(
        "DRAW_THRESHOLD",
        0.5,
        "Pictures show the detections with at least this score.",
        situational=True,
        **share,
    )
