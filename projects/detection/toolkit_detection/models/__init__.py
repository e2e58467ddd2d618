"""Detectors. Like torchvision's, each takes a list of images with values from 0 to 1."""
