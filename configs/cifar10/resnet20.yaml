# ResNet-20 as He et al. (2015) trained it, for a published test error of 8.75%.
# Result: 8.51% test error
_BASE_: resnet.yaml
MODEL: {ARGS: {depth: 20, shortcut: padding}}
SOLVER:
  OPTIMIZER: {ARGS: {nesterov: false}}
  MAX_ITER: 64000  # the rate falls at steps 32,000 and 48,000
