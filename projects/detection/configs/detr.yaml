# Fine-tunes DETR, which was trained on COCO. Name your datasets in a file based on this.
_BASE_: base.yaml
MODEL:
  NAME: hf_detector
  ARGS: {name: facebook/detr-resnet-50}
SOLVER:
  BASE_LR: 1e-4
  LR_MULTIPLIERS: {"*.backbone.*": 0.1}
  WEIGHT_DECAY: 1e-4
  CLIP_GRAD_NORM: 0.1
  MAX_EPOCHS: 30
