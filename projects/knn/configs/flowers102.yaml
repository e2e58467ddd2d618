# Untrained: the original's settings for fine-tuning a ResNet-50 on Oxford Flowers 102.
_BASE_: cub200.yaml
DATASETS:
  TRAIN: [flowers102_train]
  VAL: [flowers102_val]
  TEST: [flowers102_test]
  VAL_FRACTION: 0.0
SOLVER: {BASE_LR: 0.001, WEIGHT_DECAY: 0.0001}
