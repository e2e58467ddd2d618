# The CIFAR-10 baseline with SGD at batch 4,096, to compare with LARS.
_BASE_: baseline.yaml
SOLVER: {BASE_LR: 1.6, IMS_PER_BATCH: 4096}
LOG_PERIOD: 1ep
