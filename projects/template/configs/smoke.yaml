# A perceptron on the shipped Fashion-MNIST sample, for a few seconds.
_BASE_: quickstart
PLUGINS: [template]
MODEL:
  NAME: template_mlp
  ARGS: {width: 64}
HOOKS: [template_weight_travel]
SOLVER:
  BASE_LR: 0.02
  MAX_EPOCHS: 2
