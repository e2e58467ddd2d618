# One epoch of DINO on CIFAR-10. Because the run is so short, the teacher has a low momentum and a
# low temperature. As in the paper, the prototypes are frozen for the first epoch. For multi-crop,
# set VIEWS.SMALL_COUNT.
# Result: 40.3% kNN accuracy, against 43.3% before training; 47.5% after three epochs
_BASE_: simclr.yaml
TASK: {NAME: dino, ARGS: {momentum: 0.9, teacher_temperature: 0.02, center_momentum: 0.5}}
SOLVER:
  MAX_EPOCHS: 1
  BASE_LR: 2e-3
  GROUPS: [{NAME: prototypes, MATCH: [prototypes], START: 1ep}]
