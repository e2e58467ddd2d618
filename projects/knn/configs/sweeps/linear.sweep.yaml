# Learning rates and weight decays for a linear probe on supervised features. The rates are those of
# nn-revisit, multiplied by the batch size / 256. The unscaled rates are
#   0.5, 0.25, 0.1, 0.05, 0.025, 0.01, 0.0025, 0.001.
CONFIG: ../linear.yaml
SET: {SOLVER.IMS_PER_BATCH: 32}
GRID:
  SOLVER.BASE_LR: [0.0625, 0.03125, 0.0125, 0.00625, 0.003125, 0.00125, 0.0003125, 0.000125]
  SOLVER.WEIGHT_DECAY: [0.01, 0.001, 0.0001, 0]
