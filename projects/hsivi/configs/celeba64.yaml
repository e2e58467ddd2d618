# The paper's HSIVI sampler for CelebA-64 with 10 network calls, for 8 GPUs. It has not been
# trained. It needs a 64-pixel checkpoint of ddpm-torch, and the Inception statistics of the real
# images, as a .npz file with mu and sigma. To score against a folder of images instead, set
# FID.STATISTICS "" and DATASETS.TEST.
_BASE_: cifar10.yaml
HSIVI:
  TEACHER: {NAME: ddpm_torch, ARGS: {checkpoint: models/celeba64.pt, size: 64}}
  F_LR: 5e-5
  F_SCHEDULER: {NAME: hsivi_cosine}
SOLVER:
  BASE_LR: 1e-5
  SCHEDULER: {NAME: hsivi_cosine}
DATASETS: {TEST: []}
FID: {STATISTICS: models/celeba64_statistics.npz}
