"""Generates the reference in `docs/`, and gathers the pages of the documentation site."""
