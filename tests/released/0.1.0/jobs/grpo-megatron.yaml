# GRPO with Megatron and vLLM: Qwen2.5-7B on GSM8K, on 2 nodes of 8 GPUs.
#
#   python prepare_data.py gsm8k
#   rdma-launch submit job.yaml
#
name: grpo-megatron
nodes: 2
gpus_per_node: 8
time: 8:00:00
rdma: require            # require | prefer | off
# partition: gpu
# python: /shared/envs/verl/bin/python   # needs verl[vllm,megatron]
# env: {HF_HOME: /shared/hf}

verl:
  model_engine: megatron
  algorithm.adv_estimator: grpo
  data:
    train_files: data/gsm8k/train.parquet
    val_files: data/gsm8k/test.parquet
    train_batch_size: 512
    max_prompt_length: 512
    max_response_length: 1024
    filter_overlong_prompts: true
  actor_rollout_ref:
    model.path: Qwen/Qwen2.5-7B-Instruct
    actor:
      optim.lr: 1e-6
      ppo_mini_batch_size: 128
      use_dynamic_bsz: true
      ppo_max_token_len_per_gpu: 12288
      use_kl_loss: true
      megatron: &parallel            # 16 GPUs = 2 tensor x 2 pipeline x 4 data
        tensor_model_parallel_size: 2
        pipeline_model_parallel_size: 2
    ref.megatron: *parallel
    rollout:
      name: vllm
      n: 8
      tensor_model_parallel_size: 2
      gpu_memory_utilization: 0.5
  trainer:
    total_epochs: 5
    test_freq: 10
    save_freq: 20
    max_actor_ckpt_to_keep: 2
