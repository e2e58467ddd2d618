# PyramidNet-110 with alpha 84 on CIFAR-10.
_BASE_: resnet.yaml
MODEL: {NAME: pyramidnet, ARGS: {depth: 110, alpha: 84}}
SOLVER: {MAX_EPOCHS: 300}
