# The paper's HSIVI sampler for ImageNet-64 with 10 network calls, for 8 GPUs. Each GPU takes 32
# images. It has not been trained. The teacher is a release of improved-diffusion. celeba64.yaml
# describes the file of statistics.
_BASE_: celeba64.yaml
HSIVI:
  TEACHER:
    NAME: improved_diffusion
    ARGS: {checkpoint: models/imagenet64_uncond_100M_1500K.pt, size: 64}
  SKIP_TYPE: uniform
SOLVER: {IMS_PER_BATCH: 256}
FID: {STATISTICS: models/imagenet64_statistics.npz}
