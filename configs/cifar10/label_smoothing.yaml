# The CIFAR-10 baseline with label smoothing.
_BASE_: baseline.yaml
LOSS: {NAME: cross_entropy, ARGS: {label_smoothing: 0.1}}
