"""Run with `-s` to see the figures."""

import os
import subprocess
import sys

import pytest
from PIL import Image

# One epoch through two workers. It prints the peak of all three processes' own (anonymous) memory,
# with the pages that they share counted once.
EPOCH = r"""
import ctypes, multiprocessing, os, re, sys
from toolkit.config import load_config
from toolkit.data import BatchPlan, build_dataset, build_image_loader, describe_images

def kilobytes(pid):
    with open(f"/proc/{pid}/smaps_rollup") as file:
        return int(re.search(r"Pss_Anon: +(\d+)", file.read())[1])

cfg = load_config("quickstart")
dataset = build_dataset(cfg, sys.argv[1])
plan = BatchPlan(100, num_workers=2, start_method="fork")
loader, peak = build_image_loader(cfg, dataset, plan, describe_images(cfg, dataset)), 0
for step, _ in zip(range(1, loader.steps_per_epoch + 1), loader.steps(0)):
    if step % 20 == 0:
        # glibc holds on to tens of MiB of freed batches, by chance and whatever the dataset's size.
        ctypes.CDLL(None).malloc_trim(0)
        pids = [os.getpid(), *(child.pid for child in multiprocessing.active_children())]
        peak = max(peak, sum(map(kilobytes, pids)))
print(peak * 1024)
"""


def peak_bytes(root, count):
    for index in range(count):
        folder = root / f"class_{index // 1000}"
        if index % 1000 == 0:
            folder.mkdir(parents=True)
            Image.new("RGB", (32, 32), "orange").save(folder / "0.jpg")
        else:
            os.link(folder / "0.jpg", folder / f"{index}.jpg")
    return int(subprocess.check_output([sys.executable, "-c", EPOCH, root]))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_grows_only_by_the_index(tmp_path):
    small, large = (peak_bytes(tmp_path / str(count), count) for count in (10_000, 100_000))
    print(f"10,000 files: {small / 2**20:.0f} MiB; 100,000 files: {large / 2**20:.0f} MiB")
    assert (large - small) / 90_000 < 400  # bytes per file; its pixels would take 3,072
