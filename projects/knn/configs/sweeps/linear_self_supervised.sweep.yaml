# Learning rates and weight decays for a linear probe on self-supervised features. Set MODEL to a
# self-supervised backbone. The rates are those of nn-revisit, multiplied by the batch size / 256.
# The unscaled rates are
#   40, 20, 10, 5, 2.5, 1, 0.5, 0.1, 0.05.
CONFIG: ../linear.yaml
SET: {SOLVER.IMS_PER_BATCH: 32}
GRID:
  SOLVER.BASE_LR: [5, 2.5, 1.25, 0.625, 0.3125, 0.125, 0.0625, 0.0125, 0.00625]
  SOLVER.WEIGHT_DECAY: [0.01, 0.001, 0.0001, 0]
