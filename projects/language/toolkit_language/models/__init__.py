"""Our own GPT, and the models of transformers."""
