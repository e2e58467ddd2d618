# The CIFAR-10 baseline with LARS at batch 4,096.
_BASE_: baseline.yaml
SOLVER: {OPTIMIZER: {NAME: lars}, BASE_LR: 0.02, IMS_PER_BATCH: 4096}
LOG_PERIOD: 1ep
