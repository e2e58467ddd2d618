"""What `toolkit sample` asks of a task."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from .errors import UserError

_FLAGS = {
    "labels": "--class",
    "prompts": "--text or --prompt",
    "images": "--image or --hint",
    "batch_size": "--batch-size",
}


@dataclasses.dataclass(frozen=True)
class SampleRequest:
    """The flags of `toolkit sample`. One that was left out is None or empty: the task chooses.

    Attributes:
        output: a folder, unless the task writes one file and this has its suffix.
        labels, prompts, images: conditions, through which the samples cycle.
        size: height and width in pixels.
    """

    output: Path
    seed: int = 0
    count: int | None = None
    batch_size: int | None = None
    labels: Sequence[str] = ()
    prompts: Sequence[str] = ()
    images: Sequence[Path] = ()
    mask: Path | None = None
    size: tuple[int, int] | None = None
    steps: int | None = None
    guidance: float | None = None
    frames: int | None = None
    fps: float | None = None

    def refuse_all_but(self, *understood: str) -> None:
        """Raise a UserError if any field is set but these, `output` and `seed`."""
        for name, value in vars(self).items():
            if name not in (*understood, "output", "seed") and value not in (None, (), []):
                flag = _FLAGS.get(name, f"--{name}")
                if name in ("labels", "prompts", "images"):
                    raise UserError(
                        f"This model is not conditioned on what {flag} gives. Leave it out."
                    )
                raise UserError(f"{flag} does not apply to this model. Leave it out.")
