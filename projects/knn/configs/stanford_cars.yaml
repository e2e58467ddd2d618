# A ResNet-50 fine-tuned on Stanford Cars, with the settings of nn-revisit. It has not been trained.
_BASE_: cub200.yaml
DATASETS:
  TRAIN: [stanford_cars_train]
  TEST: [stanford_cars_test]
SOLVER: {BASE_LR: 0.0375, WEIGHT_DECAY: 0.001}
