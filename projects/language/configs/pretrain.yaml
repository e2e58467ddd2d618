# A small GPT trained from scratch on the bytes of your own text. Set DATASETS.TRAIN, and
# DATASETS.VAL or DATASETS.TEST.
_BASE_: base.yaml
TASK: causal_lm
MODEL: {NAME: gpt}
TEXT:
  MAX_LENGTH: 64
  SAMPLE: {MAX_TOKENS: 200}
SOLVER:
  OPTIMIZER: {ARGS: {betas: [0.9, 0.99]}}
  SCHEDULER: {NAME: cosine, ARGS: {min_factor: 0.1}}
  BASE_LR: 1e-3
  WEIGHT_DECAY: 0.1
  WARMUP: 5%
  IMS_PER_BATCH: 12
  MAX_ITER: 2000
  CHECKPOINT_PERIOD: 25%
TEST: {EVAL_PERIOD: 25%, IMS_PER_BATCH: 32}
LOG_PERIOD: 100
