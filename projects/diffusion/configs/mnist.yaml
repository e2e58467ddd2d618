# k-diffusion's U-Net on MNIST, for a GPU. It has 19.6 million parameters, and has not been trained
# to the end.
_BASE_: base.yaml
MODEL:
  ARGS: {channels: [128, 128, 256], depths: [2, 4, 4], self_attention: [2], dropout: 0.05}
DIFFUSION:
  SIGMA_DATA: 0.6162
  WEIGHTING: soft-min-snr
  DENSITY: cosine_interpolated
  AUGMENT_PROB: 0.12
DATASETS: {TRAIN: [mnist_train], TEST: [mnist_test]}
SOLVER: {MAX_ITER: 100000}
TEST: {EVAL_PERIOD: 10000, IMS_PER_BATCH: 250}
SAMPLING: {SAMPLER: {NAME: dpmpp_2m, ARGS: {form: heun}}}
DEMO: {PERIOD: 1000}
LOG_PERIOD: 100
