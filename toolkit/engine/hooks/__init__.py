"""Everything that a run does besides optimizing."""
