# Like language/finetune, but only LoRA adapters are trained and saved.
_BASE_: finetune.yaml
LORA: {RANK: 8}
SOLVER: {BASE_LR: 5e-4}
