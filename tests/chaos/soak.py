"""Stops real training jobs at random moments, and compares each with an unbroken run, bit for bit.

The seed fixes the plan: which signal goes to whom, in which phase, after what delay. Where exactly
it lands also depends on the machine. `make chaos` runs it. Each job is forked from this process,
which has imported torch already, and then runs `toolkit train` in a session of its own.
"""

import argparse
import collections
import contextlib
import ctypes
import fcntl
import gc
import importlib
import itertools
import multiprocessing
import os
import pty
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import termios
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
from tabulate import tabulate

from toolkit.cli import main
from toolkit.runs import read_json

HERE = Path(__file__).parent
PHASES = ["start-up", "step", "save", "eval"]
WAYS = {
    "SIGKILL": signal.SIGKILL,
    "SIGTERM": signal.SIGTERM,
    "Ctrl-C under tee": signal.SIGINT,
    "terminal closed": signal.SIGHUP,
    "SIGUSR1": signal.SIGUSR1,
    "SIGUSR2": signal.SIGUSR2,
    "SIGXCPU": signal.SIGXCPU,
}
WEIGHTS = [8, 3, 3, 3, 1, 1, 1]
SETTINGS = [
    f"PLUGINS={HERE / 'marks.py'}",
    "HOOKS=[toy_memory, chaos_marks]",
    "HOOKS.toy_memory.ballast=300000",  # so that a save lasts long enough to be hit
    "SOLVER.MAX_ITER=36",
    "SOLVER.ACCUMULATION_STEPS=2",
    "SOLVER.CHECKPOINT_PERIOD=3",
    "TEST.EVAL_PERIOD=4",
    "TEST.IMS_PER_BATCH=6",
    "TENSORBOARD.ENABLED=true",
    "DATASETS.VAL={NAME: toy_points_test, ARGS: {seed: 2}}",
]
KINDS = {
    "plain": ["DATALOADER.NUM_WORKERS=1"],
    "stream": ["DATASETS.TRAIN=toy_stream", "DATALOADER.NUM_WORKERS=1"],
    "lbfgs": ["SOLVER.OPTIMIZER={NAME: lbfgs, ARGS: {max_iter: 2}}", "SOLVER.WEIGHT_DECAY=0"],
    "sam": ["SOLVER.OPTIMIZER=sam"],
    "fsdp": ["DISTRIBUTED.FSDP=true", "MODEL.ARGS.width=131"],  # wide enough to be built in shards
}
PRELOADED = [
    "toolkit.engine",
    "toolkit.testing",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "torch.utils.tensorboard",
]
STOPS_PER_RUN = 12
PATIENCE_S = 300
PR_SET_CHILD_SUBREAPER = 36


class Failure(Exception):
    pass


class Job:
    """`way` says where the output goes: through tee, to a terminal, or else to a file."""

    def __init__(self, folder, kind, procs, way=""):
        self.folder, self.log = folder, folder.with_suffix(".log")
        self.phase_file, self.step_file = folder.with_suffix(".phase"), folder.with_suffix(".step")
        self.phase_file.write_text("start-up")
        self.step_file.write_text("")
        self.log.write_text("")
        self.stale, self.status = self.unfinished_files(), None
        self.terminal, tty = pty.openpty() if way == "terminal closed" else (None, None)
        argv = ["train", "--resume", "--num-procs", str(procs), f"OUTPUT_DIR={folder}"]
        argv += ["--config-file", str(HERE.parent / "toy" / "toy.yaml"), *SETTINGS, *KINDS[kind]]
        ready, is_ready = os.pipe()
        sys.stdout.flush()
        self.pid = os.fork()
        if self.pid == 0:
            status = 1
            try:
                self.become_job(way, tty)
                os.close(is_ready)
                status = main(argv)
                sys.stdout.flush()
            finally:
                os._exit(status)
        os.close(is_ready)
        os.read(ready, 1)
        os.close(ready)
        if tty is not None:
            os.close(tty)
            os.set_blocking(self.terminal, False)
        self.started = time.monotonic()

    def become_job(self, way, tty):
        os.setsid()
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the soak itself may run under nohup
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.environ.update(TOY_PHASE=str(self.phase_file), CHAOS_STEP=str(self.step_file))
        output = os.open(self.log, os.O_WRONLY | os.O_APPEND)
        if tty is not None:
            os.close(self.terminal)
            fcntl.ioctl(output := tty, termios.TIOCSCTTY, 0)
        elif way == "Ctrl-C under tee":
            reader, writer = os.pipe()
            self.tee = subprocess.Popen(["tee"], stdin=reader, stdout=output, stderr=output)
            os.close(reader)
            output = writer
        for descriptor in (1, 2):
            os.dup2(output, descriptor)

    def unfinished_files(self):
        """A checkpoint that is being written, or shards that have no checkpoint yet."""
        names = set(os.listdir(self.folder)) if self.folder.exists() else set()
        partial = {n for n in names if n.startswith(".model_") and n.endswith(".partial")}
        shards = {n for n in names if n.endswith(".shards")}
        return partial | {n for n in shards if f"{n.partition('.')[0]}.pth" not in names}

    def phase(self):
        if self.unfinished_files() - self.stale:
            return "save"
        return self.phase_file.read_text()

    def is_running(self):
        if self.terminal is not None:
            with contextlib.suppress(OSError), self.log.open("ab") as log:
                log.write(os.read(self.terminal, 1 << 16))
        if self.status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.status = os.waitstatus_to_exitcode(ended[1])
        return self.status is None

    def wait_for(self, condition, pause=0.01):
        """Whether `condition` came true while the job was still running."""
        while self.is_running():
            if condition():
                return True
            self.require(time.monotonic() - self.started < PATIENCE_S, "the job hung")
            time.sleep(pause)
        return False

    def close_terminal(self):
        if self.terminal is not None:
            os.close(self.terminal)
            self.terminal = None

    def finish(self, statuses):
        self.wait_for(lambda: False, pause=0.03)
        self.close_terminal()
        self.require(self.status in statuses, f"exit status {self.status}")
        with contextlib.suppress(ChildProcessError):  # the job's orphans have come to this process
            while True:
                self.require(time.monotonic() - self.started < PATIENCE_S, "processes were left")
                if not os.waitpid(-self.pid, os.WNOHANG)[0]:
                    time.sleep(0.02)

    def require(self, condition, problem):
        if not condition:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            raise Failure(f"{problem}\n{self.log.read_text(errors='replace')[-3000:]}")


def strike(job, procs, phase, way, start_up_s, rng):
    """Stop the job in `phase`. Returns the phase that it was in, or None if it finished first."""
    delay, rank, number = rng.random(), rng.randrange(procs), WAYS[way]
    target = "group" if number == signal.SIGINT else rng.choice(["group", "launcher", "rank"])
    ranks = []
    if phase == "start-up":
        job.wait_for(lambda: time.monotonic() - job.started > delay * start_up_s)
    elif job.wait_for(lambda: job.phase() != "start-up"):
        ranks = psutil.Process(job.pid).children() if procs > 1 and target == "rank" else []
        time.sleep(0.1 * delay)
    seen = []
    if not job.wait_for(lambda: seen.append(job.phase()) or phase in ("start-up", seen[-1]), 0.002):
        job.finish({0})
        return None
    pid = ranks[rank].pid if len(ranks) == procs else job.pid
    if way == "terminal closed":
        job.close_terminal()  # the kernel signals the session's leader, as a shell would its jobs
    if way != "terminal closed" or target == "group":
        with contextlib.suppress(ProcessLookupError):
            os.kill(-pid if target == "group" else pid, number)
    job.finish({0, -number, 1 if number == signal.SIGKILL else 75})
    status, step = read_json(job.folder / "status.json"), job.step_file.read_text()
    if status.get("state") == "finished":
        return None
    if number != signal.SIGKILL and step:  # before a line of ours has run, any signal kills
        outcome = job.status, status["state"], status["steps_saved"]
        job.require(outcome == (75, "stopped", int(step) + 1), f"in step {step}: {outcome}")
    return seen[-1] or "step"


def soak(root, kind, procs, stops, seed):
    """Of the runs that matched: their stops by (phase, way), and their number. Then the others."""
    from toolkit.testing import run_difference

    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    multiprocessing.set_start_method("fork", force=True)
    rng, name = random.Random(f"{seed} {kind} {procs}"), f"{kind}-on-{procs}"
    phases, matched, runs, failures = itertools.cycle(PHASES), collections.Counter(), 0, []
    whole = Job(root / name, kind, procs)
    whole.wait_for(lambda: whole.phase() != "start-up")
    start_up_s = time.monotonic() - whole.started
    whole.finish({0})
    while stops > 0:
        folder, landed, way = root / f"{name}-{runs + len(failures)}", collections.Counter(), ""
        try:
            while landed.total() < min(stops, STOPS_PER_RUN):
                (way,) = rng.choices(list(WAYS), WEIGHTS)
                job = Job(folder, kind, procs, way)
                if not (hit := strike(job, procs, next(phases), way, start_up_s, rng)):
                    break
                landed[hit, way] += 1
            last, way = Job(folder, kind, procs), "the last start"
            last.finish({0})
            difference = run_difference(whole.folder, folder)
            last.require(difference is None, difference)
        except Failure as failure:
            failures.append(f"{folder}, after {landed.total()} stops, then {way}: {failure}")
            print(f"FAILED: {failures[-1]}", flush=True)
            stops -= landed.total() + 1
            continue
        matched, runs, stops = matched + landed, runs + 1, stops - landed.total()
        print(f"{kind} on {procs} process(es): {landed.total()} stops, identical", flush=True)
        shutil.rmtree(folder)
    return matched, runs, failures


def run(args):
    os.environ["OMP_NUM_THREADS"] = "1"  # a process with a pool of threads cannot be forked
    for module in PRELOADED:
        importlib.import_module(module)
    gc.freeze()
    cases = [(k, n) for n in args.procs for k in args.kinds if (k, n) != ("fsdp", 1)]
    # A stop costs in proportion to its processes, so each case gets about the same time.
    turns = itertools.cycle([case for turn in range(6) for case in cases if turn % case[1] == 0])
    shares = collections.Counter(itertools.islice(turns, args.kills))
    root = Path(tempfile.mkdtemp(prefix="toolkit-chaos-"))
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("fork")) as pool:
        work = [pool.submit(soak, root, *case, share, args.seed) for case, share in shares.items()]
        counts, runs, failures = zip(*(each.result() for each in work), strict=True)
    matched, failed = sum(counts, collections.Counter()), sum(map(len, failures))
    print(tabulate([[way, *(matched[p, way] for p in PHASES)] for way in WAYS], PHASES, "github"))
    print(f"{matched.total()} of {args.kills} stops, in {sum(runs)} runs, ended bit-identical.")
    if failed:
        sys.exit(f"{failed} run(s) failed. Their folders are in {root}")
    shutil.rmtree(root)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=168, help="the number of stops")
    parser.add_argument("--procs", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--seed", type=int, default=0)
    run(parser.parse_args())
