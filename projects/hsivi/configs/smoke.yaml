# A few steps of the sampler for eight Gaussians, in seconds. It exercises every part of the
# project, and needs no download.
_BASE_: gaussians.yaml
HSIVI: {F_LEARNING_TIMES: 2, DDIM_STEPS: [5]}
SOLVER: {IMS_PER_BATCH: 64, MAX_ITER: 40, CHECKPOINT_PERIOD: 50%}
TEST: {EVAL_PERIOD: 50%}
SAMPLING: {EVAL_COUNT: 1000}
DEMO: {PERIOD: 50%, COUNT: 200}
LOG_PERIOD: 10
