"""One step: its phases, accumulation, precision, the update and the finite guard."""
