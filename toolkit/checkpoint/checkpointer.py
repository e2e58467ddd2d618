"""The checkpoints of one run folder: saving, pruning, and finding the one to resume from."""

import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from toolkit.runs.folder import BEST, FINAL, POINTER, STABLE
from toolkit.utils import UserError, comm
from toolkit.utils.file_io import TEMPORARY_SUFFIX, write_text

from .archive import DamagedCheckpointError, write_archive
from .files import SHARD_MARKER, open_checkpoint
from .gathering import write_gathered
from .shard_folder import write_shard_folder
from .snapshot import snapshot

logger = logging.getLogger(__name__)

_PERIODIC = re.compile(r"model_(\d{7,})\.pth")


def periodic_name(iteration: int) -> str:
    return f"model_{iteration:07d}.pth"


class Checkpointer:
    """Manages the checkpoints in a run's folder.

    Every rank calls the methods, but only rank 0 changes the folder, except that each rank writes
    its own shards.

    Args:
        folder: the run's folder.
        keep_last: the number of periodic checkpoints to keep, or 0 for all.
        lazy: when reading, leave large tensors on disk, because each rank needs only a part of
            them.
    """

    def __init__(self, folder: Path, keep_last: int = 0, lazy: bool = False) -> None:
        self.folder, self.keep_last, self.lazy = folder, keep_last, lazy
        self._writing: Future[None] | None = None
        self._damaged: list[Path] = []

    def resumable(self) -> list[Path]:
        """Return the paths of the periodic and final checkpoints, newest first."""
        found = [(_PERIODIC.fullmatch(path.name), path) for path in self.folder.glob("model_*.pth")]
        periodic = sorted(((int(match[1]), path) for match, path in found if match), reverse=True)
        final = [self.folder / FINAL] if (self.folder / FINAL).exists() else []
        return final + [path for _, path in periodic]

    def _best_is_newer(self, newest: list[Path]) -> bool:
        match = _PERIODIC.fullmatch(newest[0].name) if newest else None
        if newest and not match:
            return False
        try:  # The file is memory-mapped, so no weights are read.
            best = torch.load(self.folder / BEST, "cpu", weights_only=True, mmap=True)
            return bool(best["iteration"] > (int(match[1]) if match else -1))
        except Exception:  # The best checkpoint is missing or damaged, so use the others.
            return False

    def read(self, path: str | os.PathLike[str], verified: bool = False) -> dict[str, Any]:
        """Read any checkpoint. A lazy reader skips the checksum if rank 0 has `verified` it."""
        return open_checkpoint(path, self.lazy, verify=not (verified and self.lazy))

    def load_newest(self, or_best: bool = False) -> tuple[Path, dict[str, Any]] | None:
        """Return the path and contents of the newest intact checkpoint, or None if there was none.

        With `or_best`, the best checkpoint is a candidate too. A run must not resume from an
        earlier step than its best checkpoint, because that file would then hold weights from steps
        that may be repeated differently.

        Raises:
            UserError: if checkpoints were written, but all are missing or damaged.
        """
        problems = []
        pointer = self.folder / POINTER
        name = pointer.read_text(errors="replace").strip() if pointer.exists() else ""
        if (name == FINAL or _PERIODIC.fullmatch(name)) and not (self.folder / name).exists():
            problems.append(f"{self.folder / name}, which {POINTER} names, is missing.")
        candidates = self.resumable()
        if or_best and not problems and self._best_is_newer(candidates[:1]):
            candidates.insert(0, self.folder / BEST)
        for path in candidates:
            try:
                state = self.read(path)
            except DamagedCheckpointError as error:
                problems.append(str(error))
                self._damaged.append(path)
                continue
            for problem in problems:
                logger.warning("%s Falling back to %s.", problem, path.name)
            return path, state
        if problems:
            raise UserError(
                "\n".join(problems) + f"\nNo checkpoint in {self.folder} can be used, and starting "
                "over would lose the run. Restore one, or choose another OUTPUT_DIR."
            )
        return None

    def tidy(self) -> None:
        """Delete a killed job's temporary files, and rename the checkpoints found to be damaged."""
        if comm.is_main_process():
            for path in self.folder.glob(f".*{TEMPORARY_SUFFIX}"):
                path.unlink()
            for path in self._damaged:
                os.replace(path, path.with_suffix(".damaged"))
            newest = self.resumable()[:1]
            if newest:
                write_text(self.folder / POINTER, newest[0].name)
        self._damaged = []

    def reopen(self, iteration: int) -> None:
        """Rename the final checkpoint as a periodic one, because the run is being extended."""
        if comm.is_main_process() and (self.folder / FINAL).exists():
            os.replace(self.folder / FINAL, self.folder / periodic_name(iteration))
            write_text(self.folder / POINTER, periodic_name(iteration))

    def save(self, state: dict[str, Any], names: Sequence[str], background: bool = False) -> None:
        """Write a snapshot under each name, in order. Call `wait` before taking the snapshot."""
        if not comm.is_main_process():
            return
        if background:
            self._writing = _in_thread(lambda: self._write(state, names))
        else:
            self._write(state, names)

    def save_sharded(self, state: dict[str, Any], name: str) -> None:
        """Write live state that has sharded tensors, without any rank holding all of them.

        The best and the final checkpoint are single files, so that they are easy to copy. For a
        periodic checkpoint, each rank writes its own shards. The `.pth` file that refers to them is
        written last, so an interrupted save leaves no checkpoint.
        """
        if name in (BEST, FINAL, STABLE):
            write_gathered(self.folder / name, snapshot(state, lambda tensor, path: tensor))
            if comm.is_main_process():
                self._record(name)
            return
        tensors: dict[str, torch.Tensor] = {}

        def set_aside(tensor: torch.Tensor, path: str) -> dict[str, str]:
            key = f"{path}#{len(tensors)}" if path in tensors else path
            tensors[key] = tensor
            return {SHARD_MARKER: key}

        rest = snapshot(state, set_aside)
        folder = comm.broadcast(f"{Path(name).stem}.{secrets.token_hex(4)}.shards")
        write_shard_folder(self.folder / folder, tensors)
        self.save({**rest, "shards": {"folder": folder}}, [name])

    def wait(self) -> None:
        """Wait for a background save, and raise its error if it had one."""
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def when_written(self, callback: Callable[[], None]) -> None:
        """Call `callback` once the last save is on disk: now, or from a background thread."""
        writing = self._writing
        if writing is None:
            callback()
            return

        def wait_and_call() -> None:
            writing.result()
            callback()

        self._writing = _in_thread(wait_and_call)

    def _write(self, state: dict[str, Any], names: Sequence[str]) -> None:
        for name in names:
            write_archive(self.folder / name, state)
            self._record(name, state.get("shards", {}).get("folder"))

    def _record(self, name: str, its_shards: str | None = None) -> None:
        """Point to the checkpoint that has just been written, and delete what is not needed now."""
        if name in (BEST, STABLE):
            return
        write_text(self.folder / POINTER, name)
        periodic = [path for path in self.resumable() if path.name != FINAL]
        if self.keep_last:
            for path in periodic[self.keep_last :]:
                path.unlink()
        for folder in self.folder.glob("model_*.shards"):
            owner = folder.name.partition(".")[0] + ".pth"
            if (owner == name and folder.name != its_shards) or not (self.folder / owner).exists():
                shutil.rmtree(folder)


def _in_thread(work: Callable[[], None]) -> Future[None]:
    executor = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
    future = executor.submit(work)
    executor.shutdown(wait=False)
    return future
