# A tiny GPT that learns to spell numbers, in seconds and with no download.
_BASE_: pretrain.yaml
MODEL:
  ARGS: {layers: 2, heads: 2, width: 32}
DATASETS:
  TRAIN: spelt_numbers
  TEST: {NAME: spelt_numbers, ARGS: {count: 50, seed: 1}}
TEXT:
  MAX_LENGTH: 32
  SAMPLE: {PERIOD: 100%, MAX_TOKENS: 20}
SOLVER: {BASE_LR: 0.01, IMS_PER_BATCH: 16, MAX_ITER: 100, CHECKPOINT_PERIOD: 50%}
TEST: {EVAL_PERIOD: 50%}
LOG_PERIOD: 20
