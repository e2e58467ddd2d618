# ResNeXt-29 4x64d on CIFAR-10.
_BASE_: resnet.yaml
MODEL: {NAME: resnext, ARGS: {depth: 29, cardinality: 4, group_width: 64}}
SOLVER: {BASE_LR: 0.025, WEIGHT_DECAY: 5e-4, IMS_PER_BATCH: 32, MAX_EPOCHS: 300}
