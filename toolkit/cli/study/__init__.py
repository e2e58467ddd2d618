"""The parts of `toolkit sweep` and `toolkit compare`."""
