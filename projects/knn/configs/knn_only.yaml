# Nearest neighbours alone: nothing is trained.
#   toolkit train --config-file knn/knn_only DATASETS.TRAIN photos/train DATASETS.TEST photos/test
_BASE_: linear.yaml
KNN: {TRAIN_TYPE: knn}
SOLVER: {MAX_ITER: 1, WARMUP: 0, BASE_LR: 0.1, WEIGHT_DECAY: 0.0}  # the defaults, as nothing reads them
