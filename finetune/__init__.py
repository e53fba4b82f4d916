"""LoRA fine-tuning of large language models across unequal machines, on MLX."""

from finetune import blas

blas.install()
