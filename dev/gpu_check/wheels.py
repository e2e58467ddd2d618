"""Fetch or build the packages that a machine with torch usually lacks, for `dev.gpu_check`."""

import argparse
import shutil
import subprocess
import sys

from .checkout import WHEELS

# These packages are pure Python, so wheels that are made here work on any machine. fvcore and
# iopath publish no wheels, so `pip wheel` builds theirs.
PURE = {
    "the toolkit": "fvcore iopath yacs portalocker tabulate termcolor tqdm",
    "the tests": "pytest pytest-xdist execnet iniconfig pluggy",
    "the video project": "diffusers importlib_metadata zipp",
    "the benchmark's peers": "mmengine addict yapf platformdirs",
}
COMPILED = ["pycocotools"]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python3 -m dev.gpu_check.wheels", description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="on the GPU machine")
    parser.add_argument("--platform", default="manylinux2014_x86_64", help="of the GPU machine")
    args = parser.parse_args()
    shutil.rmtree(WHEELS, ignore_errors=True)
    pip, names = [sys.executable, "-m", "pip", "--quiet"], " ".join(PURE.values()).split()
    subprocess.run([*pip, "wheel", "--no-deps", f"--wheel-dir={WHEELS}", *names], check=True)
    download = [*pip, "download", "--no-deps", "--only-binary=:all:", f"--dest={WHEELS}"]
    target = [f"--python-version={args.python_version}", f"--platform={args.platform}"]
    subprocess.run([*download, *target, *COMPILED], check=True)
    print(f"Wrote the wheels to {WHEELS}. Copy that folder along with the checkout.")
