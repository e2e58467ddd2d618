"""A dataset that takes its time. STALL=HOW@WHERE@RANK, with WHERE `build` or `item`."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

import toy

SLOW_S = 7


def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def crawl():
    """Like a listing of files on a slow server, it takes next to no CPU time."""
    for _file in range(SLOW_S * 4):
        time.sleep(0.25)


def download():
    script = f"import time\nfor _ in range({SLOW_S * 4}): print('x', flush=True); time.sleep(0.25)"
    subprocess.run([sys.executable, "-c", script], stdout=subprocess.DEVNULL)


def poll_for_ever():
    while True:
        time.sleep(0.1)


WAYS = {
    "deadlock": threading.Event().wait,
    "poll": poll_for_ever,
    "spin": lambda: spin(600),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "hold the GIL": lambda: ctypes.PyDLL(None).sleep(600),
    "compute": lambda: spin(SLOW_S),
    "crawl": crawl,
    "download": download,
}


def stall(place):
    how, where, rank = (os.environ["STALL"] or "@@").split("@")
    if where == place and rank == os.environ.get("RANK", "0"):
        os.environ["STALL"] = ""
        WAYS[how]()


@toy.DATASET_REGISTRY.register(name="stalling_points")
class Stalling(toy.Points):
    def __init__(self):
        super().__init__()
        stall("build")

    def __getitem__(self, index):
        stall("item")
        return super().__getitem__(index)

    def sample_input(self, index):
        """With this, the search for repeated samples reads no item, and the first step stalls."""
        return self.inputs[index]
