# Untrained: the original's settings for fine-tuning a ResNet-50 on Stanford Dogs.
_BASE_: cub200.yaml
DATASETS:
  TRAIN: [stanford_dogs_train]
  TEST: [stanford_dogs_test]
SOLVER: {BASE_LR: 0.00375, WEIGHT_DECAY: 0.001}
