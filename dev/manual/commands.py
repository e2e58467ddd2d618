"""The reference of commands, which is the `--help` of each."""

import contextlib
import io
import os
from unittest import mock

from toolkit.cli.main import COMMANDS, run

from .projects import project_commands

_INTRODUCTION = """\
# Commands

This is the `--help` of each command. `python -m toolkit` is the same program as `toolkit`.
[Runs](../runs.md#train-evaluate-resume) lists the exit statuses.

"""


def page() -> str:
    """A section for each command of the core and of the projects."""
    return _INTRODUCTION + "\n".join(
        f"## `toolkit {name}`\n\n```text\n{_help(name)}```\n"
        for name in [*COMMANDS, *project_commands()]
    )


def _help(command: str) -> str:
    with (
        mock.patch.dict(os.environ, COLUMNS="88", NO_COLOR="1"),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.suppress(SystemExit),
    ):
        run([command, "--help"])
    return output.getvalue()
