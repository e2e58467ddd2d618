# MiniLM fine-tuned to classify the 77 intents of Banking77.
# Result: 93.2% test accuracy, macro-F1 0.932
_BASE_: classify.yaml
DATASETS: {TRAIN: banking77_train, TEST: banking77_test}
LOSS: {NAME: cross_entropy, ARGS: {label_smoothing: 0.1}}
SOLVER:
  BASE_LR: 3e-4
  FREEZE: ["*.word_embeddings"]
  MAX_EPOCHS: 4
  CHECKPOINT_PERIOD: 2ep
TEST: {EVAL_PERIOD: 0}
LOG_PERIOD: 100
