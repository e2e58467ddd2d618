# A search of 64 short trials of a tiny GPT on Tiny Shakespeare, to try `--prune` on.
CONFIG: ../shakespeare.yaml
SET:
  MODEL.ARGS: {layers: 2, heads: 2, width: 32}
  DATASETS: {VAL: shakespeare_val, TEST: []}
  TEXT: {MAX_LENGTH: 32, SAMPLE: {MAX_TOKENS: 10}}
  SOLVER: {SCHEDULER: wsd, WARMUP: 10, MAX_ITER: 320, CHECKPOINT_PERIOD: 0}
  TEST: {EVAL_PERIOD: 20, MAX_BATCHES: 4, IMS_PER_BATCH: 64}
GRID:
  SOLVER.BASE_LR: loguniform(1e-4, 0.3)
  SOLVER.WEIGHT_DECAY: loguniform(1e-3, 3)
  SOLVER.CLIP_GRAD_NORM: loguniform(0.1, 10)
DRAWS: 64
