"""`make gpu-wheels`: fetch or build the packages that a machine with torch usually lacks."""

import shutil
import subprocess
import sys

from .checkout import WHEELS

# These packages are pure Python, so wheels that are made here work on any machine. fvcore and
# iopath publish no wheels, so `pip wheel` builds theirs.
PACKAGES = {
    "the toolkit": "fvcore iopath yacs portalocker tabulate termcolor tqdm",
    "the tests": "pytest pytest-xdist execnet iniconfig pluggy",
    "the video project": "diffusers importlib_metadata zipp",
    "the benchmark's peers": "mmengine addict yapf platformdirs",
}

if __name__ == "__main__":
    shutil.rmtree(WHEELS, ignore_errors=True)
    names = " ".join(PACKAGES.values()).split()
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", str(WHEELS)]
    subprocess.run([*pip, *names], check=True)
    print(f"Wrote {len(names)} wheels to {WHEELS}. Copy that folder along with the checkout.")
