#!/usr/bin/env python
"""Train, resume or evaluate from a config file. It is the same program as `toolkit train`.

To write a script of your own around `DefaultTrainer`, see docs/extending.md.
"""

import sys

from toolkit.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
