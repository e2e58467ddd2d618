"""A run's folder: its lock, status and log, its saved state, and the rules for resuming it."""
