# A pretrained ResNet-18 fine-tuned on your own images, with a kNN on its features. The bank of
# features is rebuilt, and the kNN tuned again, after every epoch.
#   toolkit train --config-file knn/finetune DATASETS.TRAIN photos/train DATASETS.TEST photos/test
_BASE_: linear.yaml
KNN: {TRAIN_TYPE: finetune}
INPUT:
  AUGMENTATIONS:
    - {NAME: random_resized_crop, ARGS: {scale: [0.7, 1.0]}}
    - horizontal_flip
SOLVER:
  BASE_LR: 0.01
  WEIGHT_DECAY: 1e-4
  MAX_EPOCHS: 15
  CHECKPOINT_PERIOD: 1ep
TEST: {EVAL_PERIOD: 1ep}
LOG_PERIOD: 20
