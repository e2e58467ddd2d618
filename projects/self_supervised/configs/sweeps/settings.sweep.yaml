# Chooses the settings of the CIFAR-10 recipes, by one epoch each and on held-out images alone. Each
# method is tried with its default arguments, and with some that may suit so short a run.
#   toolkit sweep --config-file self_supervised/sweeps/settings
CONFIG: self_supervised/simclr
SET:
  DATASETS.TEST: []
  DATASETS.VAL_FRACTION: 0.1
  SOLVER.MAX_EPOCHS: 1
  TEST.EVAL_FIRST: false
CASES:
  - {TASK.NAME: simclr, TASK.ARGS.temperature: 0.2}
  - {TASK.NAME: simclr, TASK.ARGS.temperature: 0.1}
  - {TASK.NAME: moco}
  - {TASK.NAME: moco, TASK.ARGS.momentum: 0.95, TASK.ARGS.queue_size: 1024}
  - {TASK.NAME: byol}
  - {TASK.NAME: byol, TASK.ARGS.momentum: 0.9, SOLVER.LR_MULTIPLIERS: {predictor: 5}}
  - TASK.NAME: dino
    SOLVER.GROUPS: [{NAME: prototypes, MATCH: [prototypes], START: 1ep}]
  - TASK.NAME: dino
    SOLVER.GROUPS: [{NAME: prototypes, MATCH: [prototypes], START: 1ep}]
    TASK.ARGS.momentum: 0.9
    TASK.ARGS.teacher_temperature: 0.02
    TASK.ARGS.center_momentum: 0.5
GRID:
  SOLVER.BASE_LR: [2e-3, 4e-3]
