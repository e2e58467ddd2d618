# The CIFAR-10 baseline with Dual-Cutout.
_BASE_: baseline.yaml
INPUT:
  AUGMENTATIONS:
    - {NAME: random_crop, ARGS: {padding: 4}}
    - horizontal_flip
    - {NAME: dual_cutout, ARGS: {size: 16, alpha: 0.1}}
