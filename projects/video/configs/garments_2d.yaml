# The image model for video/garments, on single frames of a garment on a 20×20 canvas.
PLUGINS: [video]
OUTPUT_DIR: output/garments_2d
TASK: {NAME: video}
MODEL: {NAME: small_unet, ARGS: {widths: [16, 32, 48], temporal: false}}
VIDEO:
  FRAMES: 1
  ONLY_TEMPORAL: false
  SAMPLE: {PERIOD: 50%, CLIPS: 8, STEPS: 20, GUIDANCE: 2}
DATASETS:
  TRAIN: [{NAME: moving_images, ARGS: {images: fashion_mnist_sample_train}}]
  TEST: [{NAME: moving_images, ARGS: {images: fashion_mnist_sample_test}}]
DATALOADER: {NUM_WORKERS: 0}
SOLVER:
  OPTIMIZER: {NAME: adamw, ARGS: {betas: [0.9, 0.99]}}
  SCHEDULER: {NAME: flat_cosine, ARGS: {decay: 50%}}
  BASE_LR: 0.003
  IMS_PER_BATCH: 32
  MAX_ITER: 1200
  WARMUP: 3%
  CLIP_GRAD_NORM: 1.0
  CHECKPOINT_PERIOD: 25%
TEST: {EVAL_PERIOD: 0, IMS_PER_BATCH: 64, MAX_BATCHES: 8}
LOG_PERIOD: 50
