"""One training step: phases, accumulation, precision, the update and the check for NaNs."""
