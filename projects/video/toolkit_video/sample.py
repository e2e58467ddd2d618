"""`python -m toolkit_video.sample`, another name for `toolkit sample`."""

import sys
from collections.abc import Sequence

from toolkit.cli import run
from toolkit.utils import exit_status


def main(argv: Sequence[str] | None = None) -> None:
    run(["sample", *(sys.argv[1:] if argv is None else argv)])


if __name__ == "__main__":
    sys.exit(exit_status(main))
