"""What `toolkit submit` and `toolkit sweep --slurm` are made of."""
