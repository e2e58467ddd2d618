# A search of 64 short trials on CIFAR-10, to try `--prune` on.
CONFIG: ../quickstart.yaml
SET:
  MODEL.ARGS.widths: [8, 16, 16, 16]
  DATASETS: {TRAIN: cifar10_train, VAL_FRACTION: 0.02, TEST: []}
  SOLVER:
    {OPTIMIZER: adamw, SCHEDULER: wsd, WARMUP: 10, MAX_ITER: 320, IMS_PER_BATCH: 32, CHECKPOINT_PERIOD: 0}
  TEST.EVAL_PERIOD: 20
GRID:
  SOLVER.BASE_LR: loguniform(1e-4, 0.3)
  SOLVER.WEIGHT_DECAY: loguniform(1e-3, 3)
  LOSS.ARGS.label_smoothing: uniform(0, 0.3)
DRAWS: 64
