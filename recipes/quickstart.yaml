# What scripts/quickstart runs: a minute or two on two CPU cores.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/sample.jsonl
lora: {layers: 12}
batch: {size: 8}
optimizer: {lr: 1e-3}
train: {epochs: 4, eval_every: 7}
