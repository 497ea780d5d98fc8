# Long-sequence maths, validated on AIME 2024: GRPO with 16k-token answers, on 4 nodes of 8 GPUs.
#
#   python prepare_data.py math-aime
#   rdma-launch submit job.yaml
#
name: math-aime
nodes: 4
gpus_per_node: 8
time: 2-00:00:00
rdma: require            # require | prefer | off
# partition: gpu
# python: /shared/envs/verl/bin/python   # needs verl[vllm,fsdp]
# env: {HF_HOME: /shared/hf}

verl:
  algorithm.adv_estimator: grpo
  data:                  # the reward is 1 for a right answer and -1 for a wrong one
    train_files: data/math-aime/train.parquet
    val_files: data/math-aime/test.parquet
    train_batch_size: 256
    max_prompt_length: 2048
    max_response_length: 16384
    filter_overlong_prompts: true
  actor_rollout_ref:
    model.path: Qwen/Qwen2.5-7B
    actor:
      strategy: fsdp2
      optim: {lr: 1e-6, lr_warmup_steps: 10}
      ppo_mini_batch_size: 32
      use_dynamic_bsz: true
      ppo_max_token_len_per_gpu: 18432   # covers the longest prompt and answer
      clip_ratio_high: 0.28
      ulysses_sequence_parallel_size: 4
      entropy_from_logits_with_chunking: true
    rollout:
      name: vllm
      n: 16
      tensor_model_parallel_size: 2
      gpu_memory_utilization: 0.7
      max_model_len: 18432
      max_num_batched_tokens: 18432
      # AIME has 30 problems: average 32 samples of each, or the score is noise.
      val_kwargs: {n: 32, do_sample: true, temperature: 1.0, top_p: 0.7}
  trainer:
    total_epochs: 3
    test_freq: 10
    save_freq: 10
    max_actor_ckpt_to_keep: 2
