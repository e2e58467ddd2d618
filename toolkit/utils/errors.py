"""The errors that end a command, and the exit status of each."""

import difflib
import importlib
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType
from typing import Any

from . import credentials, output

EXIT_FAILED = 1
EXIT_USER_ERROR = 2
EXIT_PREEMPTED = 75  # EX_TEMPFAIL: run the same command again

_MOST_MISTAKES = 100


class UserError(Exception):
    """A mistake in a config, a flag or an input file.

    The message should name the mistake and say how to correct it. A command prints the message
    without a traceback, and exits with status 2.
    """


class RunError(RuntimeError):
    """A failure that is not the user's mistake, and that its message explains in full.

    A command prints the message without a traceback, and exits with status 1.
    """


class Preempted(BaseException):
    """Raised when a run stops because of a signal, such as Ctrl-C or Slurm's SIGTERM.

    Like `KeyboardInterrupt`, it is not caught by `except Exception`. A command exits with status
    75, and the run can be continued with `--resume`.
    """


class Paused(Preempted):
    """Raised when a run reaches the point that `--stop-at` names."""


@contextmanager
def errors_in(source: object) -> Iterator[None]:
    """Put the name of a file, or of another source, before a `UserError` from the block."""
    try:
        yield
    except UserError as error:
        if "\n" in str(error):
            raise UserError(f"{source}:\n{textwrap.indent(str(error), '  ')}") from None
        raise UserError(f"{source}: {error}") from None


class Mistakes(AbstractContextManager[object]):
    """Collects `UserError`s, so that the user can correct them all in one attempt.

    Use it as the context of any number of blocks. An error ends only the block that raises it.
    """

    def __init__(self) -> None:
        self._messages: list[str] = []

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        if isinstance(error, UserError):
            self._messages.append(str(error))
        if len(self._messages) >= _MOST_MISTAKES:
            self.raise_all()
        return isinstance(error, UserError)

    def raise_all(self) -> None:
        """If any errors were noted, raise one `UserError` that has a line for each."""
        if self._messages:
            raise UserError("\n".join(self._messages))


def did_you_mean(name: str, known: Iterable[str], list_up_to: int = 12) -> str:
    """Suggest what a mistyped name may have meant, for the end of an error message.

    Args:
        name: The name that was not found. Case is ignored.
        known: The names that exist.
        list_up_to: If no name is close, all known names are listed, unless there are more than
            this.

    Returns:
        A sentence with up to three close names, or else with all names, or else an empty string.
    """
    by_lower = {candidate.lower(): candidate for candidate in known}
    close = difflib.get_close_matches(name.lower(), by_lower)
    if close:
        return f"Did you mean {' or '.join(by_lower[match] for match in close)}?"
    if 0 < len(by_lower) <= list_up_to:
        return f"Choose from: {', '.join(sorted(by_lower.values()))}."
    return ""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency.

    Args:
        module: The module to import, such as `onnx.checker`.
        extra: The extra of this distribution that installs the module, such as `export`.

    Returns:
        The imported module.

    Raises:
        UserError: If the package is not installed. The message says how to install the extra.
    """
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise UserError(
            f"This needs the package {package}, which is not installed. It is in the `{extra}` "
            f"extra: run pip install 'train-toolkit[{extra}]'"
        ) from None


def describe_failure(error: BaseException) -> tuple[int, str]:
    """Return the exit status for `error`, and the text to print for it."""
    if isinstance(error, UserError):
        return EXIT_USER_ERROR, credentials.hide(f"error: {error}")
    if isinstance(error, RunError):
        return EXIT_FAILED, credentials.hide(f"error: {error}")
    if isinstance(error, Preempted | KeyboardInterrupt):
        return EXIT_PREEMPTED, str(error) or "Stopped."
    return EXIT_FAILED, credentials.hide("".join(traceback.format_exception(error)).rstrip())


def summarize(error: BaseException) -> str:
    """Return the type and message of `error` in at most 1,000 characters, with no traceback."""
    return credentials.hide(f"{type(error).__name__}: {error}")[:1000]


def exit_status(command: Callable[..., object], *args: object) -> int:
    """Run a command's function, and turn any error into a message and an exit status.

    Use it at a command's entry point: `sys.exit(exit_status(main))`.

    Args:
        command: The function to run.
        *args: The arguments to call it with.

    Returns:
        The function's result if that is an `int`, and otherwise 0. After an error, the status is 2
            for a `UserError`, 75 for `Preempted` or Ctrl-C, and 1 for any other error.
    """
    try:
        result = command(*args)
    except (Exception, Preempted, KeyboardInterrupt) as error:
        if isinstance(error, BrokenPipeError) and output.reader_is_gone(sys.stdout):
            output.discard(sys.stdout)  # a reader such as `head` has closed the pipe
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
