# The paper's ImageNet-64 recipe at 10 network calls, for 8 GPUs of 32 images. Not trained. The
# teacher is a release of improved-diffusion; the statistics are as in celeba64.yaml.
_BASE_: celeba64.yaml
HSIVI:
  TEACHER:
    NAME: improved_diffusion
    ARGS: {checkpoint: models/imagenet64_uncond_100M_1500K.pt, size: 64}
  SKIP_TYPE: uniform
SOLVER: {IMS_PER_BATCH: 256}
FID: {STATISTICS: models/imagenet64_statistics.npz}
