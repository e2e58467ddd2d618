# Four steps: a validation and the best save after the second, and a periodic save after the third.
TASK: supervised
MODEL: {NAME: bench_stack, ARGS: {blocks: 32, width: 2048}, DEVICE: cpu}
DATASETS:
  TRAIN: {NAME: bench_points, ARGS: {size: 32}}
  VAL: {NAME: bench_points, ARGS: {size: 3}}
  TEST: {NAME: bench_points, ARGS: {size: 5}}
DATALOADER: {NUM_WORKERS: 0}
SOLVER: {OPTIMIZER: adamw, BASE_LR: 1e-5, IMS_PER_BATCH: 8, MAX_ITER: 4, CHECKPOINT_PERIOD: 3}
TEST: {EVAL_PERIOD: 2}
EMA: {ENABLED: true}
CHECKPOINT: {BACKGROUND: false}
DISTRIBUTED: {FSDP: true}
HOOKS: [bench_phases]
TENSORBOARD: {ENABLED: false}
