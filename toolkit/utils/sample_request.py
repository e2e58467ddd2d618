"""What `toolkit sample` asks of a task."""

import argparse
from pathlib import Path


class SampleRequest(argparse.Namespace):
    """The flags of `toolkit sample`, which a task receives in `write_samples(request)`.

    A task declares flags of its own in `add_sample_flags(parser)`, with `parser.add_argument`. Each
    must take one value, and becomes a further attribute here. Any other flag is refused.

    Attributes:
        output: The folder to write to. A task that writes a single file uses this as the file's
            path if it has the right suffix.
        output_is_default: True if `--output` was left out. A task that prints its samples then need
            not write a file.
        seed: The seed of the random draws.
        count: The number of samples, or None to leave that to the task.
    """

    output: Path
    output_is_default: bool
    seed: int
    count: int | None
