# gaussians.yaml with the paper's objective: layers weigh their noise variance, and samples are
# drawn independently. The paper's code has no toy recipe, so the networks and rates are ours.
_BASE_: gaussians.yaml
HSIVI: {LAYER_WEIGHT_POWER: 2, ANTITHETIC: false}
