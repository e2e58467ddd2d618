"""The proof, before the first step, that the step as configured equals the plain one."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial

import torch

from toolkit.data import Chunk
from toolkit.modeling.modes import shapes_made_by
from toolkit.tasks import Shortcut
from toolkit.tasks.rows import Part, join_rows, take_rows
from toolkit.utils import UserError, allocator, comm, logger, map_tensors, torch_compat

from ..parallel.placement import Placement
from .comparison import Outcome, SideStep, disagreement, largest_gap, on_any_rank
from .phase import PhaseRunner

CHECKED = "checked against plain PyTorch"
_SPLIT = "a batch split over "

# The plain step of a split batch gets no more samples than a chunk has, or than fill this many
# values of activations.
_MAX_ACTIVATIONS = 1 << 27


class SplitError(UserError):
    """The step depends on how its batch is split."""


class _Problem(Exception):
    """A step cannot be compared, or a shortcut cannot be used. The message says why."""


class Proof:
    """Decides which shortcuts a run takes, and checks that its batch may be split.

    Every rank must make the same calls, and all reach the same decisions.

    Attributes:
        verdicts: for each shortcut and for the split, by name: how it was checked, or None if it is
            not in use. Checkpoints keep these, so that a resumed run rounds as an unbroken one.
        is_due: whether `settle` has yet to run.
    """

    is_due = True

    def __init__(self, placement: Placement, shortcuts: Sequence[Shortcut]) -> None:
        self.placement = placement
        self.shortcuts = shortcuts
        self.verdicts: dict[str, str | None] = {}
        self._agreed = f"its losses {CHECKED}" if placement.sharded else CHECKED
        for shortcut in shortcuts:
            if shortcut.required:  # It may change the weights, which the optimizers must follow.
                shortcut.switch(True)

    @allocator.returning_large_blocks()  # The trials would leave the heap a third larger.
    def settle(self, runners: Sequence[PhaseRunner], chunks: list[Chunk]) -> None:
        """Try whatever has no verdict yet on the first step's chunks, and log what is in use.

        Raises:
            UserError: if the split, or a shortcut that the user asked for, changes the step.
        """
        earlier = self.verdicts
        verdicts = self.verdicts = {}
        self.is_due = False
        runtime = self.placement.runtime
        ranks = runtime.plan.world_size
        chunks_each = runtime.plan.accumulation_steps
        self._switch_to([])
        if ranks * chunks_each > 1:
            split = f"{_SPLIT}{ranks} process(es) and {chunks_each} chunk(s) each"
            verdicts[split] = earlier.get(split) or "not checked"
            if split not in earlier and runtime.cfg.SOLVER.CHECK_SPLIT:
                verdicts[split] = self.check_split(runners, chunks)
        in_use: list[Shortcut] = []
        take = partial(SideStep(self.placement, runners).plain, chunks[0])

        @cache
        def plain(disturbance: int) -> Outcome:
            self._switch_to([])
            return take(disturbance)

        for shortcut in self.shortcuts:
            verdict = earlier.get(shortcut.name)
            try:
                _agree_on(shortcut.obstacle())
                if shortcut.name not in earlier or (shortcut.required and not verdict):
                    verdict = self._try([*in_use, shortcut], plain, take)
            except _Problem as problem:
                if shortcut.required:
                    cure = f" Set {shortcut.key} to auto or false." if shortcut.key else ""
                    raise UserError(f"Cannot use {shortcut.name}: {problem}.{cure}") from None
                logger.info("Not using %s: %s.", shortcut.name, problem)
                verdict = None
            verdicts[shortcut.name] = verdict
            if verdict:
                in_use.append(shortcut)
        self._switch_to(in_use)
        if used := [f"{name} ({verdict})" for name, verdict in verdicts.items() if verdict]:
            logger.info("Shortcuts: %s.", "; ".join(used))
        for name, verdict in earlier.items():
            if bool(verdict) != bool(verdicts.get(name)) and not name.startswith(_SPLIT):
                logger.warning(
                    "The run began %s %s, so it will not match an unbroken one bit for bit.",
                    "with" if verdict else "without",
                    name,
                )

    def _switch_to(self, in_use: Sequence[Shortcut]) -> None:
        for shortcut in self.shortcuts:
            shortcut.switch(shortcut in in_use)

    def _try(
        self, together: list[Shortcut], plain: Callable[[int], Outcome], take: Callable[[], Outcome]
    ) -> str | None:
        """Try the last of these shortcuts on top of the others, and return its verdict."""
        shortcut = together[-1]

        def with_shortcuts() -> Outcome:
            self._switch_to(together)
            with shortcut.watching():
                return take()

        try:
            _attempt(lambda: plain(0), "the plain step")
        except _Problem as problem:  # The first real step will fail too, with the whole story.
            if not shortcut.required:
                raise
            return f"not checked: {problem}"
        outcome = _attempt(with_shortcuts, "with it, the step")
        if not comm.any_rank(shortcut.was_taken)[0]:
            _agree_on(shortcut.obstacle())
            return "not checked: no call suited it" if shortcut.required else None
        if gap := disagreement(plain, outcome):
            raise _Problem(f"with it, {gap} from plain PyTorch's")
        return self._agreed

    def check_split(self, runners: Sequence[PhaseRunner], chunks: list[Chunk]) -> str:
        """Compare the step on samples of this batch, whole and split. Return the verdict.

        Raises:
            SplitError: if the two differ by more than rounding.
        """
        step = SideStep(self.placement, runners, per_sample=True)
        if not runners:
            return CHECKED
        try:
            whole, parts, first_row = self._trial_batch(step, chunks)
            plain = cache(partial(step.plain, whole))
            collectives = torch_compat.collectives_so_far()
            _attempt(lambda: plain(0), "the plain step")
            if torch_compat.collectives_so_far() != collectives:
                raise _Problem("the loss calls torch.distributed")
            gap = disagreement(plain, _attempt(lambda: step.split(parts, first_row), "a part"))
            if gap:
                drift, _ = largest_gap(plain(0).losses, step.plain(whole, repeats=2).losses, set())
                if comm.any_rank(step.drew_numbers or drift > 1e-7)[0]:
                    raise _Problem("the loss draws random numbers, or keeps state")
        except _Problem as reason:
            return f"not checked: {reason}"
        if gap:
            raise SplitError(
                f"When a batch is split over processes or SOLVER.ACCUMULATION_STEPS, {gap} from "
                "the whole batch's. If the loss is a mean over tokens or pixels, give it a `count` "
                '(in its Phase, or as a method of the model), and for a sum, reduction="sum". If '
                "it compares samples, compute it in a toolkit.tasks.Criterion, or gather them with "
                "comm.all_gather_with_grad in a Phase with splittable=False. If the difference is "
                "intended, set SOLVER.CHECK_SPLIT false."
            )
        return self._agreed

    def _trial_batch(self, step: SideStep, chunks: list[Chunk]) -> tuple[Chunk, list[Chunk], int]:
        """Choose as many of the step's samples as fit at once.

        Returns:
            Those samples as one batch, this rank's chunks of it, and the position of their first.
        """
        world = comm.get_world_size()
        rank = comm.get_rank()
        own = chunks[0]

        def forward() -> None:
            with self.placement.runtime.autocast():
                for runner in step.runners:
                    runner.phase.loss(map_tensors(torch.clone, own.batch))

        values = _MAX_ACTIVATIONS
        with step.isolated(), comm.alone(), suppress(Exception):
            values = sum(shape.numel() for shape in shapes_made_by(forward)) or values
        limit = min(comm.all_gather(max(own.count, own.count * _MAX_ACTIVATIONS // values)))
        # The samples are spread over the chunks of the first ranks, which are enough for that.
        is_needed = rank * sum(chunk.count for chunk in chunks) < 2 * limit
        given = [Part(*chunk) for chunk in chunks] if is_needed else []
        ranks = comm.all_gather_tensors(given, self.placement.runtime.device)
        parts = [part for of_rank in ranks for part in of_rank]
        pool = parts[0]
        with suppress(Exception):
            pool = Part(join_rows(parts), sum(part.size for part in parts))
        size = min(limit, pool.size)
        # A model may need two samples in a chunk, if training always gives it that many.
        least = min(2, *(part.size for part in parts))
        count = min(len(chunks), size // least // world)
        if count * world < 2:
            raise _Problem("too few samples fit at once")
        rows = [index * pool.size // size for index in range(size)]
        mine = comm.split_evenly(range(size), world)[rank]
        wanted = [range(size), *comm.split_evenly(mine, count)]
        try:
            whole, *own_chunks = [
                Chunk(take_rows(pool, rows[each.start : each.stop]), len(each)) for each in wanted
            ]
        except ValueError as error:
            raise _Problem(error) from None
        return whole, own_chunks, mine.start


def _agree_on(problem: str | None) -> None:
    """Raise `_Problem` on all ranks if any of them has one."""
    if found := on_any_rank(problem):
        raise _Problem(found)


def _attempt(take: Callable[[], Outcome], what: str) -> Outcome:
    """Return the outcome of a step, or raise `_Problem` on all ranks if one has none."""
    try:
        outcome = take()
        is_finite = all(each.isfinite().all() for part in outcome for each in part.values())
        problem = None if is_finite else f"{what} is not finite"
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        problem = f"{what} fails ({first_line:.300})"
    _agree_on(problem)
    return outcome
