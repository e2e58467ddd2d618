"""Standard output and error for a process that must keep running after their reader has gone."""

import errno
import io
import os
import select
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO


class _Tolerant:
    """A text stream that drops what it cannot write."""

    def __init__(self, stream: TextIO | None) -> None:
        self.stream = stream or io.StringIO()  # A process may be started without the stream.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        self._attempt(self.stream.write, text)
        return len(text)

    def flush(self) -> None:
        with suppress(ValueError):  # Other code may have closed the stream.
            self._attempt(self.stream.flush)

    def _attempt(self, method: Callable[..., object], *text: str) -> None:
        try:
            method(*text)
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):  # a closed pipe, or a closed terminal
                discard(self.stream)


def discard(stream: TextIO) -> None:
    """Redirect `stream` to the null device, so that Python's flush at exit does not fail."""
    with suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def reader_is_gone(stream: TextIO) -> bool:
    poll = select.poll()
    with suppress(OSError):  # The stream may not be a file.
        poll.register(stream, select.POLLERR | select.POLLHUP)
    return bool(poll.poll(0))


@contextmanager
def tolerant() -> Iterator[None]:
    """Inside the block, keep `print` from raising an error when its output has been closed.

    That happens when a run is stopped: Ctrl-C also ends a `tee`, and a hang-up closes the terminal.
    """
    out = _Tolerant(sys.stdout)
    err = _Tolerant(sys.stderr)
    try:
        with redirect_stdout(out), redirect_stderr(err):
            yield
    finally:
        out.flush()
        err.flush()


def printable(text: str) -> str:
    """Return `text` with its line breaks and terminal codes written as escape sequences."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def tell(text: str) -> None:
    """Write a line to standard error, and ignore a failure to write it."""
    print(f"{text}\n", end="", file=_Tolerant(sys.stderr), flush=True)


@contextmanager
def quiet() -> Iterator[None]:
    """Hide the progress bars and warnings of transformers and diffusers inside the block."""
    # Their advice does not apply to our users.
    with ExitStack() as restore:
        for library in ("transformers", "diffusers"):
            if library in sys.modules:
                logging = sys.modules[library].utils.logging
                restore.callback(logging.set_verbosity, logging.get_verbosity())
                if logging.is_progress_bar_enabled():
                    restore.callback(logging.enable_progress_bar)
                logging.set_verbosity_error()
                logging.disable_progress_bar()
        yield
