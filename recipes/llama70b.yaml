# Llama 3.3 70B (37 GB) on whatever hosts there are: replicas where it fits, else a pipeline, else streamed from disk.
#   mpirun --hostfile hosts python -m finetune.train recipes/llama70b.yaml data.train=my_rows.jsonl
model: mlx-community/Llama-3.3-70B-Instruct-4bit
data:
  train: data/sample.jsonl
  max_length: 512
lora: {layers: 4}  # the 76 blocks below run once for each example, and are cached
batch: {size: 20}
optimizer: {lr: 1e-4}
train: {epochs: 3}
