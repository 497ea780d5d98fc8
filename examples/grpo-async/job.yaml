# Asynchronous GRPO: Qwen2.5-7B on GSM8K, with one node of 8 GPUs that trains while another generates.
#
#   python prepare_data.py gsm8k
#   rdma-launch submit job.yaml
#
name: grpo-async
nodes: 2                 # both pools: the trainer gets what the rollout leaves
gpus_per_node: 8
time: 8:00:00
rdma: require            # the weights cross the fabric at every step
# partition: gpu
# python: /shared/envs/verl/bin/python   # needs verl[vllm,fsdp] 0.9, and CuPy for the `nccl` backend
# env: {HF_HOME: /shared/hf}

verl:
  algorithm:
    adv_estimator: grpo
    # Samples come from older weights, so the ratio is taken against the log-probs that they were drawn with.
    rollout_correction.bypass_mode: true
  data:
    train_files: data/gsm8k/train.parquet
    val_files: data/gsm8k/test.parquet
    train_batch_size: 256  # must be parameter_sync_step x ppo_mini_batch_size
    max_prompt_length: 512
    max_response_length: 1024
    filter_overlong_prompts: true
  actor_rollout_ref:
    model.path: Qwen/Qwen2.5-7B-Instruct
    actor:
      strategy: fsdp2
      optim.lr: 1e-6
      ppo_mini_batch_size: 64
      use_dynamic_bsz: true
      ppo_max_token_len_per_gpu: 16384
    rollout:
      name: vllm
      nnodes: 1            # the rollout's own pool
      n_gpus_per_node: 8
      n: 8
      tensor_model_parallel_size: 1
      gpu_memory_utilization: 0.6
      calculate_log_probs: true
      checkpoint_engine.backend: nccl   # or nixl, mooncake
  trainer:
    v1:
      trainer_mode: separate_async
      separate_async.parameter_sync_step: 4   # updates between two weight syncs
      sampler.max_off_policy_threshold: 8     # a sample that spans more versions of the weights is dropped
    total_epochs: 5
    test_freq: 10
    save_freq: 20
    max_actor_ckpt_to_keep: 2
