# A kNN on a pretrained ResNet-18's features of your own images, with no training.
#   toolkit train --config-file knn/knn_only DATASETS.TRAIN photos/train DATASETS.TEST photos/test
_BASE_: linear.yaml
KNN: {TRAIN_TYPE: knn}
# The optimizer's keys go back to their defaults, because nothing reads them here.
SOLVER: {MAX_ITER: 1, WARMUP: 0, BASE_LR: 0.1, WEIGHT_DECAY: 0.0}
