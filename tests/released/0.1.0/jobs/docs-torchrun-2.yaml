name: sft
nodes: 2
gpus_per_node: 8
runner: torchrun
retries: 2
verl:
  model.path: Qwen/Qwen2.5-7B-Instruct
  data: {train_files: data/train.parquet, train_batch_size: 256}
  optim.lr: 1e-5
