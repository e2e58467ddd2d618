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
    """The flags of `toolkit sample`, which a task receives in `write_samples(request)`.

    The field of a flag that was left out is None or empty, and the task then chooses the value.

    Attributes:
        output: The folder to write to. A task that writes a single file uses this as the file's
            path if it has the right suffix.
        seed: The seed of the random draws.
        count: The number of samples.
        batch_size: The number of samples to make at a time in each process.
        labels: The classes to condition on. The samples cycle through them.
        prompts: Captions to condition on, or texts to continue. The samples cycle through them.
        images: Image files to condition on. The samples cycle through them.
        mask: An image file that is white where the conditioning image is to be repainted.
        size: The height and width in pixels.
        steps: The number of steps of the sampler.
        guidance: The strength of guidance, where 1 means none.
        frames: The number of frames in a clip.
        fps: The frames per second of a clip.
        max_tokens: The largest number of tokens to add to a text.
        temperature: The temperature at which tokens are drawn. 0 takes the likeliest token.
        top_k: Draw each token from this many of the likeliest. 0 means all tokens.
        top_p: Draw each token from the likeliest ones that together have this probability.
        output_is_default: True if `--output` was left out. A task that prints its samples then need
            not write a file.
        negative_prompt: The caption that guidance steers away from.
        hint_guidance: The guidance for a clip's first frame, if that frame is generated too.
        scheduler: The name of the solver for a clip.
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
        """Refuse the flags that the task does not support.

        Args:
            *understood: The names of the fields that the task supports. `output` and `seed` are
                always allowed.

        Raises:
            UserError: If any other field is set.
        """
        allowed = (*understood, "output", "output_is_default", "seed")
        for name, value in vars(self).items():
            if name not in allowed and value not in (None, (), []):
                flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
                if name in ("labels", "prompts", "images"):
                    raise UserError(
                        f"This model is not conditioned on what {flag} gives. Leave it out."
                    )
                raise UserError(f"{flag} does not apply to this model. Leave it out.")
