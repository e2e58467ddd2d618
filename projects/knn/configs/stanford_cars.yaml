# Untrained: the original's settings for fine-tuning a ResNet-50 on Stanford Cars.
_BASE_: cub200.yaml
DATASETS:
  TRAIN: [stanford_cars_train]
  TEST: [stanford_cars_test]
SOLVER: {BASE_LR: 0.0375, WEIGHT_DECAY: 0.001}
