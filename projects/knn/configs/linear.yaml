# A tuned kNN, a linear probe and their mixture, on a pretrained ResNet-18 and your own images. It
# needs the `pretrained` extra. A fifth of each class is held out for tuning.
#   toolkit train --config-file knn/linear DATASETS.TRAIN photos/train DATASETS.TEST photos/test
PLUGINS: [knn]
TASK: {NAME: knn}
KNN: {TRAIN_TYPE: linear}
MODEL: {NAME: timm/resnet18.a1_in1k}
LOSS: {NAME: knn_reg, ARGS: {alpha: 0.01}}
DATASETS: {VAL_FRACTION: 0.2}
SOLVER:
  OPTIMIZER: {NAME: sgd}
  SCHEDULER: {NAME: cosine}
  BASE_LR: 0.01
  WEIGHT_DECAY: 1e-3
  WARMUP: 10%
  IMS_PER_BATCH: 16
  MAX_EPOCHS: 100
  CHECKPOINT_PERIOD: 15min  # an epoch takes less time than saving the backbone
TEST: {EVAL_PERIOD: 0, IMS_PER_BATCH: 64}
LOG_PERIOD: 10%
