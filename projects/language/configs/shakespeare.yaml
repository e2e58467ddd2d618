# Tiny Shakespeare by characters, with the model and budget of nanoGPT's CPU settings.
_BASE_: pretrain.yaml
DATASETS: {TRAIN: shakespeare_train, TEST: shakespeare_val}
TEXT:
  TOKENIZER: characters
  SAMPLE: {PROMPTS: ["ROMEO:"]}
