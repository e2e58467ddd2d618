"""The errors that end a command, and the exit status of each."""

import difflib
import importlib
import sys
import traceback
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from . import output

EXIT_FAILED = 1
EXIT_USER_ERROR = 2
EXIT_PREEMPTED = 75  # EX_TEMPFAIL: run the same command again


CAVEAT = {"caveat": True}
"""Pass it as `extra` with a warning that bears on the results, to have it repeated beside them."""


class UserError(Exception):
    """A mistake in a config, flag or input file. The message names it and gives the cure."""


class RunError(RuntimeError):
    """A failure that its message explains in full, so that a traceback would add nothing."""


class Preempted(BaseException):
    """A signal asked the run to stop. Like KeyboardInterrupt, it passes `except Exception`."""


def did_you_mean(name: str, known: Iterable[str], list_up_to: int = 12) -> str:
    """A sentence with the known names nearest to `name`, or with all of them if they are few."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower, n=3, cutoff=0.6)
    if close:
        return f"Did you mean {' or '.join(by_lower[match] for match in close)}?"
    if 0 < len(by_lower) <= list_up_to:
        return f"Choose from: {', '.join(sorted(by_lower.values()))}."
    return ""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra of this distribution installs it."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise UserError(
            f"This needs the package {package}, which is not installed. It is in the `{extra}` "
            f"extra: in the toolkit's folder, run pip install '.[{extra}]'"
        ) from None


def describe_failure(error: BaseException) -> tuple[int, str]:
    """The exit status for `error`, and the text to show for it."""
    if isinstance(error, UserError):
        return EXIT_USER_ERROR, f"error: {error}"
    if isinstance(error, RunError):
        return EXIT_FAILED, f"error: {error}"
    if isinstance(error, Preempted | KeyboardInterrupt):
        return EXIT_PREEMPTED, str(error) or "Stopped."
    return EXIT_FAILED, "".join(traceback.format_exception(error)).rstrip()


def summarize(error: BaseException) -> str:
    """`error` without a traceback, for a place that has little room."""
    return f"{type(error).__name__}: {error}"[:1000]


def exit_status(command: Callable[..., Any], *args: Any) -> int:
    """Run `command(*args)`, print what went wrong if anything did, and return the exit status.

    For a command's entry point: `sys.exit(exit_status(main))`.
    """
    try:
        result = command(*args)
    except (Exception, Preempted, KeyboardInterrupt) as error:
        if isinstance(error, BrokenPipeError) and output.reader_is_gone(sys.stdout):
            output.discard(sys.stdout)  # the reader, such as `head`, has seen enough
            return EXIT_FAILED
        status, text = describe_failure(error)
        output.tell(text)
        return status
    return result if type(result) is int else 0


def exit_with_status(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    """A `sys.excepthook` that gives a script the messages and exit statuses of `exit_status`."""
    if not isinstance(error, UserError | RunError | Preempted):
        sys.__excepthook__(kind, error, trace)
        return
    status, text = describe_failure(error)
    output.tell(text)
    sys.exit(status)
