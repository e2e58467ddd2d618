"""A plugin that adds the stand-in device, with the limits of Apple's GPUs."""

import os

from toolkit.testing.stand_in import ledger

# torch's loss scaler computes in float64 on every device but the real MPS.
ledger.like_mps = not os.environ.get("WATCH_WAITS")
