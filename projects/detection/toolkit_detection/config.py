"""The `DETECTION` keys."""

from toolkit.config import CfgNode


def add_config(cfg: CfgNode) -> None:
    """Add the `DETECTION` keys to a config. The toolkit calls this when it loads the plugin.

    Args:
        cfg: the config to extend in place.
    """
    cfg.DETECTION = CfgNode()
    define = cfg.DETECTION.define
    share = {"minimum": 0, "maximum": 1, "may_change": True}
    define("SCORE_THRESHOLD", 0.05, "Detections with a lower score are dropped.", **share)
    define(
        "NMS_THRESHOLD",
        0.5,
        "Two detections of one class count as the same object if their IoU is above this value.",
        **share,
    )
    define(
        "MAX_DETECTIONS",
        100,
        "The most detections that are kept and scored for each image. COCO's standard is 100.",
        minimum=1,
        may_change=True,
    )
    define(
        "DRAW_THRESHOLD",
        0.5,
        "Only detections with at least this score are drawn in pictures or printed.",
        situational=True,
        **share,
    )
