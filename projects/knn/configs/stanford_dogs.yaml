# A ResNet-50 fine-tuned on Stanford Dogs, with the settings of nn-revisit. It has not been trained.
_BASE_: cub200.yaml
DATASETS:
  TRAIN: [stanford_dogs_train]
  TEST: [stanford_dogs_test]
SOLVER: {BASE_LR: 0.00375, WEIGHT_DECAY: 0.001}
