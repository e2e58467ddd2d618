# SGD, Adam and LARS at a small and a large batch on Fashion-MNIST, with three seeds each. The
# learning rates are common choices and were not tuned. They grow with the square root of the batch
# size.
CONFIG: ../fashion_mnist/fast.yaml
SET:
  MODEL.ARGS: {widths: [8, 16, 32], pool_after: [1, 2]}
  DATASETS.VAL_FRACTION: 0.1
  SOLVER.MAX_EPOCHS: 3
  TEST.EVAL_PERIOD: 0.5ep
  LOG_PERIOD: 0.25ep
CASES:
  - {SOLVER.OPTIMIZER: sgd, SOLVER.IMS_PER_BATCH: 128, SOLVER.BASE_LR: 0.1}
  - {SOLVER.OPTIMIZER: sgd, SOLVER.IMS_PER_BATCH: 2048, SOLVER.BASE_LR: 0.4}
  # The next case is a control: a large batch with the unscaled learning rate.
  - {SOLVER.OPTIMIZER: sgd, SOLVER.IMS_PER_BATCH: 2048, SOLVER.BASE_LR: 0.1}
  - {SOLVER.OPTIMIZER: adam, SOLVER.IMS_PER_BATCH: 128, SOLVER.BASE_LR: 0.003}
  - {SOLVER.OPTIMIZER: adam, SOLVER.IMS_PER_BATCH: 2048, SOLVER.BASE_LR: 0.012}
  - {SOLVER.OPTIMIZER: lars, SOLVER.IMS_PER_BATCH: 128, SOLVER.BASE_LR: 0.005}
  - {SOLVER.OPTIMIZER: lars, SOLVER.IMS_PER_BATCH: 2048, SOLVER.BASE_LR: 0.02}
GRID:
  SEED: [0, 1, 2]
