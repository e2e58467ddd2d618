# SmolLM2 tuned by DPO on your own records of prompt, chosen and rejected. Set DATASETS.TRAIN, and
# DATASETS.VAL or DATASETS.TEST.
_BASE_: finetune.yaml
TASK: {NAME: dpo, ARGS: {beta: 0.1}}
MODEL: {NAME: hf/HuggingFaceTB/SmolLM2-135M-Instruct}
SOLVER: {BASE_LR: 5e-6, MAX_EPOCHS: 1}
