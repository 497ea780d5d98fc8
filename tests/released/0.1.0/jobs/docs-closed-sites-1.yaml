name: closed
gpus_per_node: 8
container: {image: "verlai/verl:latest"}
env: {HF_HOME: /shared/hf, HF_HUB_OFFLINE: 1}
verl:
  actor_rollout_ref.model.path: Qwen/Qwen2.5-1.5B-Instruct
  data.train_files: https://example.org/train.parquet
  data.val_files: hf://datasets/my-group/my-set/test.parquet
