"""Scoring a task: in validation, at the end of a run, or from a checkpoint."""
