# A ResNet-50 fine-tuned on Oxford Flowers 102, with the settings of nn-revisit. It has not been
# trained.
_BASE_: cub200.yaml
DATASETS:
  TRAIN: [flowers102_train]
  VAL: [flowers102_val]
  TEST: [flowers102_test]
  VAL_FRACTION: 0.0
SOLVER: {BASE_LR: 0.001, WEIGHT_DECAY: 0.0001}
