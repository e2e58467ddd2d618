# The CIFAR-10 baseline with LARS at batch 1,024.
_BASE_: baseline.yaml
SOLVER: {OPTIMIZER: {NAME: lars}, BASE_LR: 0.01, IMS_PER_BATCH: 1024}
LOG_PERIOD: 1ep
