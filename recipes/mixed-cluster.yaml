# Adapters on every block of a 32B model (17 GB), for unequal Macs: a 64 GB one is a replica of its own, two 24 GB ones
# form a pipeline beside it, and each replica's share follows its measured speed.
#   finetune plan recipes/mixed-cluster.yaml --hosts 64GB,24GB,24GB
model: mlx-community/Qwen2.5-32B-Instruct-4bit
data:
  train: data/sample.jsonl
  max_length: 1024
lora: {rank: 8, alpha: 16}
batch: {size: 24}
optimizer: {lr: 1e-4}
train: {epochs: 2}
