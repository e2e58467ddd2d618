# A light Faster R-CNN on the BCCD blood cells, in minutes on two CPU cores.
# Result: test AP 0.622, AP50 0.923
_BASE_: base.yaml
MODEL:
  ARGS:
    strides: [8, 16]
    freeze_norm: false
    anchor_scales: [3, 5, 8]
    aspect_ratios: [1]  # cells are round
DATASETS: {TRAIN: bccd_trainval, TEST: bccd_test}
INPUT:
  SIZE: [288, 384]
  # Blood smears are pale, so ImageNet's mean and std would give the frozen layers little contrast.
  MEAN: [0.72, 0.67, 0.68]
  STD: [0.12]
  AUGMENTATIONS:
    - {NAME: RandomCrop, ARGS: {size: [256, 320]}}
    - {NAME: SanitizeBoundingBoxes, ARGS: {min_size: 12}}  # drops boxes that the crop cut thin
    - RandomHorizontalFlip
    - RandomVerticalFlip
    - {NAME: ColorJitter, ARGS: {brightness: 0.1, contrast: 0.15}}
SOLVER:
  FREEZE: [backbone.body.conv1, backbone.body.bn1, backbone.body.layer1]
  BASE_LR: 1e-3
  MAX_EPOCHS: 22
  CHECKPOINT_PERIOD: 25%
EMA: {ENABLED: true, DECAY: 0.995}
DETECTION: {SCORE_THRESHOLD: 0.01}
TEST: {EVAL_PERIOD: 0, FLIP: true}
LOG_PERIOD: 1ep
