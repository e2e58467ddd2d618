# A small GPT on the characters of Tiny Shakespeare, with the model and budget of nanoGPT's CPU
# settings.
# Result: validation loss 1.899
_BASE_: pretrain.yaml
DATASETS: {TRAIN: shakespeare_train, TEST: shakespeare_val}
TEXT:
  TOKENIZER: characters
  SAMPLE: {PROMPTS: ["ROMEO:"]}
