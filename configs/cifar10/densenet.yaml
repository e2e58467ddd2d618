# DenseNet-BC-100 with growth rate 12 on CIFAR-10.
_BASE_: resnet.yaml
MODEL: {NAME: densenet, ARGS: {depth: 100, growth: 12}}
SOLVER: {BASE_LR: 0.05, IMS_PER_BATCH: 32, MAX_EPOCHS: 300}
