"""What the three commands share."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any

from toolkit.engine import load_task
from toolkit.utils import ArgumentParser, UserError

from .task import VideoTask

_MAX_SIDE = 4096


def number(kind: type, lowest: float, highest: float = math.inf) -> Callable[[str], Any]:
    """An argparse type for a finite number in a range."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not (lowest <= value <= highest and math.isfinite(value)):
            limit = f"{lowest} to {highest}" if highest < math.inf else f"at least {lowest}"
            raise argparse.ArgumentTypeError(f"expected {limit}, got {text}")
        return value

    parse.__name__ = kind.__name__  # argparse names it in errors
    return parse


def frame_size(text: str) -> tuple[int, int]:
    """An argparse type for `512` or `320x512`."""
    sides = [number(int, 1, _MAX_SIDE)(side) for side in text.lower().split("x", 1)]
    return sides[0], sides[-1]


def add_checkpoint_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--plugin", action="append", default=[], help="a file or module that the run needs"
    )
    parser.add_overrides("config overrides, such as VIDEO.BASE if that folder has moved")


def load_video_task(checkpoint: str, plugins: Sequence[str], overrides: Sequence[str]) -> VideoTask:
    task = load_task(checkpoint, plugins=["video", *plugins], overrides=overrides)
    if not isinstance(task, VideoTask):
        raise UserError(f"{checkpoint} is from the task {task.cfg.TASK.NAME}, not video.")
    return task
