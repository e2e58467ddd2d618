# SimCLR with a ResNet-18 on your own images, which need no labels. It needs the `pretrained` extra,
# but downloads no weights. TASK.NAME may also be moco, byol or dino.
#   toolkit train --config-file self_supervised/base DATASETS.TRAIN photos
PLUGINS: [self_supervised]
TASK: {NAME: simclr}
MODEL: {NAME: timm/resnet18.a1_in1k, ARGS: {pretrained: false}}
INPUT:
  AUGMENTATIONS:
    - {NAME: random_resized_crop, ARGS: {scale: [0.2, 1.0]}}
    - horizontal_flip
    - color_jitter
    - random_grayscale
    - gaussian_blur
SOLVER:
  OPTIMIZER: {NAME: adamw}
  SCHEDULER: {NAME: cosine}
  BASE_LR: 1e-3
  WARMUP: 5%
  WEIGHT_DECAY: 0.05
  DECAY_NORMS_AND_BIASES: false
  IMS_PER_BATCH: 64
  MAX_EPOCHS: 100
TEST: {EVAL_PERIOD: 10%}
