# Learning rates and weight decays for knn/finetune. The rates are those of nn-revisit, multiplied
# by the batch size / 256. The unscaled rates are
#   0.05, 0.025, 0.005, 0.0025, 0.0005, 0.00025.
CONFIG: ../finetune.yaml
SET: {SOLVER.IMS_PER_BATCH: 32}
GRID:
  SOLVER.BASE_LR: [0.00625, 0.003125, 0.000625, 0.0003125, 0.0000625, 0.00003125]
  SOLVER.WEIGHT_DECAY: [0.01, 0.001, 0.0001, 0.00001]
