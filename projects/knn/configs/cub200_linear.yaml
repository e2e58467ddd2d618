# Only the head of a ResNet-50, on augmented CUB-200-2011 images, with the settings of nn-revisit.
# It has not been trained.
_BASE_: cub200.yaml
MODEL: {ARGS: {frozen: true}}
SOLVER: {BASE_LR: 0.025, IMS_PER_BATCH: 2048, MAX_EPOCHS: 100, WARMUP: 10ep}
