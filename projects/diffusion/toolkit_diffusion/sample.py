"""`python -m toolkit_diffusion.sample`, another name for `toolkit sample`."""

import sys

from toolkit.cli import main

if __name__ == "__main__":
    sys.exit(main(["sample", *sys.argv[1:]]))
