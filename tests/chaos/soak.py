"""Stops real training jobs at random moments, and compares each with an unbroken run, bit for bit.

The seed fixes the plan: which signal goes to whom, in which phase, after what delay. Where exactly
it lands also depends on the machine. `make chaos` runs the full soak.
"""

import argparse
import collections
import contextlib
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from toolkit.testing import run_difference

ROOT = Path(__file__).parents[2]
PHASES = ["start-up", "step", "save", "eval"]
SETTINGS = [
    "SOLVER.MAX_EPOCHS=15",
    "SOLVER.ACCUMULATION_STEPS=2",
    "SOLVER.CHECKPOINT_PERIOD=3",
    "DATALOADER.NUM_WORKERS=1",
    "TENSORBOARD.ENABLED=true",
    "HOOKS.toy_memory.ballast=1000000",  # so that a save lasts long enough to be hit
    "DATASETS.VAL={NAME: toy_points_test, ARGS: {seed: 2}}",
]
PATIENCE_S = 300


class Job:
    def __init__(self, folder, procs):
        self.folder, self.phase_file = folder, folder.with_suffix(".phase")
        self.phase_file.write_text("start-up")
        self.stale = set(folder.glob(".model_*.partial"))
        command = [
            sys.executable,
            ROOT / "tools" / "train_net.py",
            "--resume",
            "--num-procs",
            str(procs),
        ]
        command += ["--config-file", ROOT / "tests" / "toy" / "toy.yaml", f"OUTPUT_DIR={folder}"]
        self.log = folder.with_suffix(".log")
        self.started = time.monotonic()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command + SETTINGS,
                env=os.environ | {"TOY_PHASE": str(self.phase_file), "OMP_NUM_THREADS": "1"},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def phase(self):
        if set(self.folder.glob(".model_*.partial")) - self.stale:
            return "save"
        return self.phase_file.read_text()

    def wait_for(self, condition):
        """Whether `condition` came true while the job was still running."""
        while self.process.poll() is None:
            if condition():
                return True
            self.require(time.monotonic() - self.started < PATIENCE_S, "the job hung")
            time.sleep(0.001)
        return False

    def members(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == self.process.pid and process.status() != "zombie":
                    found.append(process)
        return found

    def finish(self, statuses):
        self.wait_for(lambda: False)
        self.require(self.process.returncode in statuses, f"exit status {self.process.returncode}")
        while self.members():
            self.require(time.monotonic() - self.started < PATIENCE_S, "processes were left behind")
            time.sleep(0.05)
        return self.process.returncode

    def require(self, condition, problem):
        if not condition:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            sys.exit(f"FAILED: {problem}\n{self.log.read_text()}")


def strike(job, procs, phase, number, start_up_s, rng):
    """Signal the job in `phase`. Returns the phase that it was in, or None if it finished first."""
    delay, target, rank = (
        rng.random(),
        rng.choice(["group", "launcher", "rank"]),
        rng.randrange(procs),
    )
    if phase == "start-up":
        job.wait_for(lambda: time.monotonic() - job.started > delay * start_up_s)
    else:
        job.wait_for(lambda: job.phase() != "start-up")
        time.sleep(0.3 * delay)
    launcher = psutil.Process(job.process.pid) if job.process.poll() is None else None
    ranks = launcher.children() if launcher and procs > 1 and phase != "start-up" else []
    seen = []
    if not job.wait_for(lambda: seen.append(job.phase()) or phase in ("start-up", seen[-1])):
        job.finish({0})
        return None
    pid = ranks[rank].pid if target == "rank" and len(ranks) == procs else job.process.pid
    with contextlib.suppress(ProcessLookupError):
        os.kill(-pid if target == "group" else pid, number)
    if number == signal.SIGKILL:
        job.finish({0, 1, -signal.SIGKILL})
    else:  # before Python has run a line of ours, SIGTERM still kills
        job.finish({0, 75, -signal.SIGTERM})
    return seen[-1] or "step"


def soak(folder, kills, process_counts, seed):
    rng = random.Random(seed)
    plan = itertools.cycle(itertools.product(PHASES, [signal.SIGKILL, signal.SIGTERM]))
    landed, runs = collections.Counter(), 0
    for procs in process_counts:
        whole = Job(folder / f"whole{procs}", procs)
        whole.wait_for(lambda whole=whole: whole.phase() != "start-up")
        start_up_s = time.monotonic() - whole.started
        whole.finish({0})
        left = -(-kills // len(process_counts))
        while left:
            runs += 1
            broken, stops = folder / f"broken{runs}", 0
            while left and stops < 12:
                phase, number = next(plan)
                hit = strike(Job(broken, procs), procs, phase, number, start_up_s, rng)
                if hit is None:
                    break
                landed[hit, number.name] += 1
                left, stops = left - 1, stops + 1
                if (broken / "results.json").exists():
                    break
            last = Job(broken, procs)
            last.finish({0})
            difference = run_difference(whole.folder, broken)
            last.require(difference is None, f"on {procs} process(es), {difference}")
            print(f"run {runs}: {procs} process(es), {stops} stops, identical", flush=True)
    for phase in PHASES:
        print(
            f"{phase:<9}{landed[phase, 'SIGKILL']:>3} SIGKILL {landed[phase, 'SIGTERM']:>3} SIGTERM"
        )
    print(f"{landed.total()} stops in {runs} runs; every run matched its unbroken twin.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=102)
    parser.add_argument("--procs", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="toolkit-chaos-") as temporary:
        soak(Path(temporary), args.kills, args.procs, args.seed)
