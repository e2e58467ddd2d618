# airbench's method, which learns CIFAR-10 in ten epochs.
# Result: 94.35% test accuracy
MODEL: {NAME: airbench, ARGS: {norm_momentum: 0.2}}
LOSS: {NAME: cross_entropy, ARGS: {label_smoothing: 0.2}}
DATASETS:
  TRAIN: [cifar10_train]
  TEST: [cifar10_test]
INPUT:
  AUGMENTATIONS:
    - {NAME: random_crop, ARGS: {padding: 2, padding_mode: reflect}}
    - alternating_flip
SOLVER:
  AMP: {ENABLED: auto}
  IMS_PER_BATCH: 1000
  ACCUMULATION_STEPS: 4
  MAX_EPOCHS: 10
  CHECKPOINT_PERIOD: 1min
  SCHEDULER: {NAME: linear, ARGS: {min_factor: 0}}
  # These settings are for the biases. Their rate and the head's are large because the network
  # divides its features by 256.
  OPTIMIZER: {NAME: sgd, ARGS: {momentum: 0.85}}
  BASE_LR: 53
  WEIGHT_DECAY: 3.77e-5
  GROUPS:
    - {NAME: whitening, MATCH: [body.0], STOP: 3ep}
    - {NAME: head, MATCH: [head], LR: 670, WEIGHT_DECAY: 3e-6}
    - NAME: filters
      RANKS: [4]
      LR: 0.17
      WEIGHT_DECAY: 0
      OPTIMIZER:
        NAME: muon
        ARGS: {momentum: 0.6, ns_steps: 3, normalize_weights: true, precision: auto}
TEST: {EVAL_PERIOD: 0, FLIP: true, SHIFT: 1}
LOG_PERIOD: 1ep
