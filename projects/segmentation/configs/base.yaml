# A U-Net for semantic segmentation of your own data. The other segmentation recipes build on this
# one. Name your datasets in a file that has this one as its _BASE_.
PLUGINS: [segmentation]
TASK: {NAME: segmentation}
MODEL: {NAME: segmentation_unet}
LOSS: {NAME: cross_entropy, ARGS: {ignore_index: 255}}
INPUT:
  AUGMENTATIONS:
    - {NAME: random_crop, ARGS: {padding: 2}}
    - horizontal_flip
SOLVER:
  OPTIMIZER: {NAME: adamw}
  SCHEDULER: {NAME: cosine}
  BASE_LR: 5e-3
  WEIGHT_DECAY: 0.01
  WARMUP: 5%
  IMS_PER_BATCH: 16
  MAX_EPOCHS: 20
