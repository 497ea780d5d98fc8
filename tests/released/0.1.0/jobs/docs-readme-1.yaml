name: qwen2-7b-grpo
nodes: 8
gpus_per_node: 8
time: 4:00:00
python: /shared/envs/verl/bin/python
rdma: require
retries: 2
verl:
  algorithm.adv_estimator: grpo
  data: {train_files: data/gsm8k/train.parquet, train_batch_size: 512}
  actor_rollout_ref.model.path: Qwen/Qwen2-7B-Instruct
  actor_rollout_ref.actor.use_dynamic_bsz: true
