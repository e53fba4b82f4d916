# A small model on one laptop with 8 GB or more:
#   finetune train recipes/laptop.yaml data.train=my_rows.jsonl
model: mlx-community/Llama-3.2-3B-Instruct-4bit
data:
  train: data/sample.jsonl
  max_length: 1024
batch: {size: 8}
train: {epochs: 2}
