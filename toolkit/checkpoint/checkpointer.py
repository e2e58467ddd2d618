"""The checkpoints of one run folder: saving, pruning, and finding the one to resume from."""

import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from toolkit.runs.folder import BEST, FINAL, POINTER, RESUMABLE, periodic_name, resumable, step_of
from toolkit.utils import CheckpointState, UserError, comm, logger
from toolkit.utils.file_io import TEMPORARY_SUFFIX, write_text

from .archive import DamagedCheckpointError, write_archive
from .shard_folder import write_shards
from .snapshot import snapshot, write_gathered


@dataclass
class Checkpointer:
    """Manages the checkpoints in a run's folder.

    Every rank calls `save`, but only rank 0 changes the folder, except that each rank writes its
    own shards. Only rank 0 calls the other methods, apart from `wait`.

    Attributes:
        folder: the run's folder.
        keep_last: the number of periodic checkpoints to keep, or 0 for all.
        sharded: whether FSDP shards the state.
        on_saved: called with the number of steps in each checkpoint, once that is on disk.
    """

    folder: Path
    keep_last: int
    sharded: bool
    on_saved: Callable[[int], None]
    _writing: Future[None] | None = None
    _damaged: tuple[Path, ...] = ()

    def find_newest(self, read: Callable[[str], object]) -> Path | None:
        """Return the newest checkpoint that `read` finds intact, or None if there was none.

        The best checkpoint is a candidate too. A run must not resume from an earlier step than its
        best checkpoint, because that file would then hold weights from steps that may be repeated
        differently.

        Raises:
            UserError: if checkpoints were written, but all are missing or damaged.
        """
        folder = self.folder
        problems = []
        candidates = resumable(folder)
        pointer = folder / POINTER
        name = pointer.read_text(errors="replace").strip() if pointer.exists() else ""
        if RESUMABLE.fullmatch(name) and folder / name not in candidates:
            problems.append(f"{folder / name}, which {POINTER} names, is missing.")
        else:
            with suppress(Exception):  # The best checkpoint may be missing or damaged.
                # The file is memory-mapped, so no weights are read.
                best = torch.load(folder / BEST, "cpu", weights_only=True, mmap=True)
                if all(best["iteration"] > step_of(path) for path in candidates):
                    candidates.insert(0, folder / BEST)
        for path in candidates:
            try:
                read(str(path))
            except DamagedCheckpointError as error:
                problems.append(str(error))
                self._damaged += (path,)
                continue
            for problem in problems:
                logger.warning("%s Falling back to %s.", problem, path.name)
            return path
        if problems:
            raise UserError(
                "\n".join(problems) + f"\nNo checkpoint in {folder} can be used, and starting "
                "over would lose the run. Restore one, or choose another OUTPUT_DIR."
            )
        return None

    def tidy(self) -> None:
        """Delete a killed job's temporary files, and rename the checkpoints found to be damaged."""
        for path in self.folder.glob(f".*{TEMPORARY_SUFFIX}"):
            path.unlink()
        for path in self._damaged:
            path.replace(path.with_suffix(".damaged"))
        if checkpoints := resumable(self.folder):
            write_text(self.folder / POINTER, checkpoints[0].name)

    def reopen(self, iteration: int) -> None:
        """Rename the final checkpoint as a periodic one, because the run is being extended."""
        final = self.folder / FINAL
        if final.exists():
            final.replace(self.folder / periodic_name(iteration))
            write_text(self.folder / POINTER, periodic_name(iteration))

    def save(self, state: CheckpointState, names: list[str], background: bool = False) -> None:
        """Write live state under each name, in order. Call `wait` before the state is collected.

        Sharded state takes one name, and no rank holds all of it. The best and the final checkpoint
        are single files, so that they are easy to copy. For a periodic checkpoint, each rank writes
        its own shards. The `.pth` file that refers to them is written last, so an interrupted save
        leaves no checkpoint.
        """
        if self.sharded:
            (name,) = names
            if name == periodic_name(state["iteration"]):
                state = write_shards(self.folder / name, state)
            write_gathered(self.folder / name, state)
            if comm.is_main_process():
                self._record(name, state)
        elif comm.is_main_process():
            state = snapshot(state, copies_all=background)
            if background:
                self._writing = ThreadPoolExecutor(1).submit(self._write, state, names)
            else:
                self._write(state, names)

    def wait(self) -> None:
        """Wait for a background save, and raise its error if it had one."""
        writing = self._writing
        self._writing = None
        if writing:
            writing.result()

    def _write(self, state: CheckpointState, names: list[str]) -> None:
        for name in names:
            write_archive(self.folder / name, state)
            self._record(name, state)

    def _record(self, name: str, state: CheckpointState) -> None:
        """Point to the checkpoint that has just been written, and delete what is not needed now."""
        if RESUMABLE.fullmatch(name):
            write_text(self.folder / POINTER, name)
            if self.keep_last:
                periodic = [path for path in resumable(self.folder) if path.name != FINAL]
                for path in periodic[self.keep_last :]:
                    path.unlink()
            for folder in self.folder.glob("model_*.shards"):
                owner = folder.name.partition(".")[0] + ".pth"
                is_replaced = owner == name and state.get("shards") != {"folder": folder.name}
                if is_replaced or not (self.folder / owner).exists():
                    shutil.rmtree(folder)
        self.on_saved(state["iteration"] + 1)
