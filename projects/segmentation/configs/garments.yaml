# Scenes of overlapping Fashion-MNIST garments. Those of the test scenes are never trained on.
_BASE_: base.yaml
MODEL:
  ARGS: {widths: [16, 24, 48, 64]}
DATASETS:
  TRAIN:
    - {NAME: garment_scenes, ARGS: {source: fashion_mnist_train, count: 24000}}
  TEST:
    - {NAME: garment_scenes, ARGS: {source: fashion_mnist_test, count: 1000}}
INPUT: {AUGMENTATIONS: []}  # no scene is seen twice
SOLVER: {MAX_EPOCHS: 1, CHECKPOINT_PERIOD: 25%}
TEST: {EVAL_PERIOD: 25%, IMS_PER_BATCH: 50}
LOG_PERIOD: 100
