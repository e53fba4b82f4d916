"""LoRA fine-tuning of large language models across unequal machines, on MLX."""
