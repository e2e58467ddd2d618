# An HSIVI sampler for CIFAR-10 with 10 network calls and a diffusers teacher, for 8 GPUs. It has
# the paper's settings but not the paper's teacher, which cifar10_paper.yaml has. It has not been
# trained. Download the teacher with
#   hf download google/ddpm-cifar10-32 --local-dir models/ddpm-cifar10-32
_BASE_: base.yaml
HSIVI:
  TEACHER: {NAME: diffusers, ARGS: {folder: models/ddpm-cifar10-32}}
  NUM_STEPS: 10
  GAMMA_PER_ELEMENT: true
  DDIM_STEPS: [10]
SOLVER: {IMS_PER_BATCH: 128, CHECKPOINT_PERIOD: 10000}
# Published scores compare 50,000 samples with the training images.
DATASETS: {TEST: [cifar10_train]}
TEST: {EVAL_PERIOD: 10000, EVAL_START: 10000, IMS_PER_BATCH: 250}
SAMPLING: {EVAL_COUNT: 50000}
DEMO: {PERIOD: 10000, START: 10000}
