"""Hooks: everything that a run does besides its training steps, such as validating and saving."""
