"""Tools for working on the toolkit. They are not installed with it."""
