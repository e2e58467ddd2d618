"""Text classification and causal language models."""
