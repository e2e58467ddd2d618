# SmolLM2 fine-tuned on your own conversations, through its chat template. Set DATASETS.TRAIN, and
# DATASETS.VAL or DATASETS.TEST.
_BASE_: finetune.yaml
MODEL: {NAME: hf/HuggingFaceTB/SmolLM2-135M-Instruct}
TEXT: {CHAT: true}
SOLVER: {MAX_EPOCHS: 1}
