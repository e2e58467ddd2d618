# As finetune, but only adapters train, and only they are saved.
_BASE_: finetune.yaml
LORA: {RANK: 8}
SOLVER: {BASE_LR: 5e-4}
