# A search of 64 short trials on the bundled sample of Fashion-MNIST, to try `--prune` on.
CONFIG: ../quickstart.yaml
SET:
  MODEL.ARGS.widths: [8, 16, 16, 16]
  DATASETS.VAL_FRACTION: 0.2
  DATASETS.TEST: []
  SOLVER: {SCHEDULER: wsd, WARMUP: 10, MAX_ITER: 320, IMS_PER_BATCH: 32, CHECKPOINT_PERIOD: 0}
  TEST.EVAL_PERIOD: 20
GRID:
  SOLVER.BASE_LR: loguniform(3e-3, 3)
  SOLVER.WEIGHT_DECAY: loguniform(1e-5, 3e-2)
  LOSS.ARGS.label_smoothing: uniform(0, 0.3)
DRAWS: 64
