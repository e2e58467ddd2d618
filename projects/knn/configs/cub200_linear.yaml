# Untrained: the original's settings for training only the head, on augmented CUB-200-2011 images.
_BASE_: cub200.yaml
MODEL: {ARGS: {frozen: true}}
SOLVER: {BASE_LR: 0.025, IMS_PER_BATCH: 2048, MAX_EPOCHS: 100, WARMUP: 10ep}
