"""What `toolkit sample` asks of a task."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from .errors import UserError

_FLAGS = {
    "labels": "--class",
    "prompts": "--text or --prompt",
    "images": "--image or --hint",
}


@dataclasses.dataclass(frozen=True)
class SampleRequest:
    """The flags of `toolkit sample`. One that was left out is None or empty: the task chooses.

    Attributes:
        output: a folder, unless the task writes one file and this has its suffix.
        labels, prompts, images: conditions, through which the samples cycle.
        size: height and width in pixels.
        max_tokens, temperature, top_k, top_p: the length of a text, and how its tokens are drawn.
        output_is_default: `--output` was left out, so a task that prints need write no file.
        negative_prompt: the caption that guidance steers away from.
        hint_guidance: the guidance of a clip's first frame, if that is generated too.
        scheduler: the name of a clip's solver.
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
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    output_is_default: bool = False
    negative_prompt: str | None = None
    hint_guidance: float | None = None
    scheduler: str | None = None

    def refuse_all_but(self, *understood: str) -> None:
        """Raise a UserError if any field is set but these, `output` and `seed`."""
        allowed = (*understood, "output", "output_is_default", "seed")
        for name, value in vars(self).items():
            if name not in allowed and value not in (None, (), []):
                flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
                if name in ("labels", "prompts", "images"):
                    raise UserError(
                        f"This model is not conditioned on what {flag} gives. Leave it out."
                    )
                raise UserError(f"{flag} does not apply to this model. Leave it out.")
