"""A plugin that adds the stand-in device, with the limits of Apple's GPUs."""

from toolkit.testing.stand_in import ledger

ledger.like_mps = True
