# Three epochs of four steps.
PLUGINS: [toy.py]
TASK: supervised
MODEL: {NAME: toy_net, DEVICE: cpu}
DATASETS: {TRAIN: toy_points_train, TEST: toy_points_test}
DATALOADER: {NUM_WORKERS: 0}
SOLVER:
  OPTIMIZER: adamw
  BASE_LR: 0.02
  WEIGHT_DECAY: 0.01
  WARMUP: 2
  IMS_PER_BATCH: 12
  MAX_EPOCHS: 3
TEST: {EVALUATORS: toy_accuracy, IMS_PER_BATCH: 4}
EMA: {ENABLED: true}
HOOKS: [toy_memory]
LOG_PERIOD: 3
TENSORBOARD: {ENABLED: false}
