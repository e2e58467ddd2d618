# DETR, pretrained on COCO and fine-tuned on your own data. Name your datasets in a file that has
# this one as its _BASE_.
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
