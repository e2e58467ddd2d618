"""`Shortcut`: a faster way to compute a step, which must prove itself before it is used."""

from contextlib import AbstractContextManager, nullcontext


class Shortcut:
    """A faster way to compute the same losses and gradients. `Task.shortcuts` may list some.

    The first step is computed with and without it. If the two disagree by more than rounding, the
    shortcut stays off, or the run is refused if it is `required`. A resumed run keeps the outcome.

    Attributes:
        name: what the log calls it, and the key of the outcome in a checkpoint.
        key: the config key that turns it off, if there is one.
        required: whether the user asked for it.
        was_taken: whether the step that was just watched made any use of it. If not, nothing has
            been shown, and a shortcut that is not `required` stays off.
    """

    name: str
    key = ""
    required = False
    was_taken = True

    def switch(self, on: bool) -> None:
        """Turn the shortcut on or off for all later steps."""
        raise NotImplementedError

    def obstacle(self) -> str | None:
        """Return the reason why it cannot be used here, if one is known without a trial."""
        return None

    def watching(self) -> AbstractContextManager[None]:
        """Return the context for its trial, which may set `was_taken`, or raise to reject it."""
        return nullcontext()
