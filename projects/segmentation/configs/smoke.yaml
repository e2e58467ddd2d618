# A tiny U-Net on scenes of the bundled garments, in seconds.
_BASE_: base.yaml
MODEL:
  ARGS: {widths: [8, 16]}
DATASETS:
  TRAIN:
    - {NAME: garment_scenes, ARGS: {source: fashion_mnist_sample_train, count: 80, size: 36}}
  TEST:
    - {NAME: garment_scenes, ARGS: {source: fashion_mnist_sample_test, count: 30, size: 36}}
SOLVER: {IMS_PER_BATCH: 8, MAX_EPOCHS: 3, BASE_LR: 0.02}
