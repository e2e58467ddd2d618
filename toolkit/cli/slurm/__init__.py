"""The parts of `toolkit submit` and `toolkit sweep --slurm`."""
