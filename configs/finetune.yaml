# A pretrained ResNet-18, fine-tuned on your own images. It needs the `pretrained` extra.
#   toolkit train --config-file finetune DATASETS.TRAIN photos/train DATASETS.VAL photos/val
# Add MODEL.ARGS.frozen true to train only the head. The image size, mean and std are those of the
# pretrained model.
MODEL: {NAME: timm/resnet18.a1_in1k}
LOSS: {NAME: cross_entropy, ARGS: {label_smoothing: 0.1}}
INPUT:
  AUGMENTATIONS:
    - {NAME: random_resized_crop, ARGS: {scale: [0.5, 1.0]}}
    - horizontal_flip
SOLVER:
  OPTIMIZER: {NAME: adamw}
  SCHEDULER: {NAME: cosine}
  BASE_LR: 1e-3
  WARMUP: 10%
  WEIGHT_DECAY: 0.05
  DECAY_NORMS_AND_BIASES: false
  IMS_PER_BATCH: 16
  MAX_EPOCHS: 10
