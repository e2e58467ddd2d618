# A tiny diffusion U-Net on bundled images, in seconds. It exercises every part of the project, but
# is too short to learn to draw.
_BASE_: base.yaml
MODEL:
  ARGS: {channels: [8, 16], depths: [1, 1], patch_size: 2, mapping_width: 16, dropout: 0.05}
DIFFUSION: {CLASS_CONDITIONAL: true, AUGMENT_PROB: 0.12}
DATASETS: {TRAIN: [fashion_mnist_sample_train], TEST: [fashion_mnist_sample_test]}
SOLVER: {BASE_LR: 5e-3, IMS_PER_BATCH: 12, MAX_ITER: 20, CHECKPOINT_PERIOD: 50%}
TEST: {EVAL_PERIOD: 50%, IMS_PER_BATCH: 64}
SAMPLING: {STEPS: 3, GUIDANCE: 1.5, EVAL_COUNT: 32}
DEMO: {PERIOD: 50%, COUNT: 10}
FID: {EXTRACTOR: {NAME: pixels, ARGS: {size: 4}}}
LOG_PERIOD: 5
