# What the recipes share. To train on your own data, name your datasets in a file based on this.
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
