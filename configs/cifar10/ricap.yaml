# The CIFAR-10 baseline with RICAP, which takes the place of the crop.
_BASE_: baseline.yaml
INPUT:
  AUGMENTATIONS:
    - horizontal_flip
    - {NAME: ricap, ARGS: {beta: 0.3}}
