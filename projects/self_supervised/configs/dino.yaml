# One epoch of DINO on CIFAR-10. So short a run needs a quick, sharp teacher. As in the paper, the
# prototypes stay as they are for the first epoch. For multi-crop, set VIEWS.SMALL_COUNT.
_BASE_: simclr.yaml
TASK: {NAME: dino, ARGS: {momentum: 0.9, teacher_temperature: 0.02, center_momentum: 0.5}}
SOLVER:
  MAX_EPOCHS: 1
  BASE_LR: 2e-3
  GROUPS: [{NAME: prototypes, MATCH: [prototypes], START: 1ep}]
