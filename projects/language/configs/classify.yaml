# MiniLM fine-tuned to classify your own labelled texts. Set DATASETS.TRAIN, and DATASETS.VAL or
# DATASETS.TEST.
_BASE_: base.yaml
TASK: {NAME: text_classification, ARGS: {head_rate: 10}}
MODEL: {NAME: hf/sentence-transformers/all-MiniLM-L6-v2}
SOLVER:
  SCHEDULER: {NAME: linear}
  BASE_LR: 1e-4
  IMS_PER_BATCH: 32
  MAX_EPOCHS: 5
