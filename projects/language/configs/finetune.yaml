# DistilGPT2 fine-tuned on your own text, or on prompts and responses. Set DATASETS.TRAIN, and
# DATASETS.VAL or DATASETS.TEST.
_BASE_: base.yaml
TASK: causal_lm
MODEL: {NAME: hf/distilbert/distilgpt2}
SOLVER:
  SCHEDULER: {NAME: linear}
  BASE_LR: 1e-4
  IMS_PER_BATCH: 8
  MAX_EPOCHS: 3
