"""Using a trained task, with nothing but its checkpoint."""
