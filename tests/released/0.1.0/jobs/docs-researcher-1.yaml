name: my-run
nodes: 2
gpus_per_node: 8
time: 4:00:00
python: /shared/envs/verl/bin/python
rdma: require    # stop, with the reason, rather than train over TCP
retries: 2       # outlive time limits, preemptions and two faults
verl:
  algorithm.adv_estimator: grpo
  data: {train_files: data/gsm8k/train.parquet, val_files: data/gsm8k/test.parquet}
  actor_rollout_ref.model.path: Qwen/Qwen2.5-1.5B-Instruct
  actor_rollout_ref.actor.use_dynamic_bsz: true
