"""Datasets whose items are an image and its objects."""
