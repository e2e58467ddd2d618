# A tuned kNN, a linear probe and their mixture, on features that were computed earlier. The file of
# features holds X_train, y_train, X_test and y_test.
#   toolkit train --config-file knn/features DATASETS.TRAIN task.npz
_BASE_: linear.yaml
TASK: {NAME: knn_features}
MODEL: {NAME: linear_probe}
TEST: {IMS_PER_BATCH: 1024}
