# A tiny FCOS detector on drawn shapes of mixed sizes, in seconds.
_BASE_: base.yaml
MODEL:
  NAME: fcos
  ARGS:
    backbone: {NAME: convnet, ARGS: {widths: [8, 16, 32, 32], pool_after: [1, 2, 3]}}
    strides: [8, 16]
    channels: 32
    head_depth: 1
DATASETS:
  TRAIN:
    - {NAME: shapes, ARGS: {count: 96}}
  TEST:
    - {NAME: shapes, ARGS: {count: 24, seed: 1}}
SOLVER: {IMS_PER_BATCH: 8, MAX_EPOCHS: 6, BASE_LR: 5e-3}
TEST: {EVAL_PERIOD: 3ep}
