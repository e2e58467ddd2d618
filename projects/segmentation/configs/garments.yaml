# A small U-Net on scenes of overlapping Fashion-MNIST garments. The garments in the test scenes do
# not occur in training.
# Result: test mean IoU 0.548, pixel accuracy 0.898
_BASE_: base.yaml
MODEL:
  ARGS: {widths: [16, 24, 48, 64]}
DATASETS:
  TRAIN:
    - {NAME: garment_scenes, ARGS: {source: fashion_mnist_train, count: 24000}}
  TEST:
    - {NAME: garment_scenes, ARGS: {source: fashion_mnist_test, count: 1000}}
INPUT: {AUGMENTATIONS: []}  # not needed, because no scene is seen twice
SOLVER: {MAX_EPOCHS: 1, CHECKPOINT_PERIOD: 25%}
TEST: {EVAL_PERIOD: 25%, IMS_PER_BATCH: 50}
LOG_PERIOD: 100
