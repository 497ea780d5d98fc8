# DAPO: Qwen2.5-7B on maths, with dynamic sampling and a penalty for overlong answers, on 4 nodes of 8 GPUs.
#
#   python prepare_data.py math-aime
#   rdma-launch submit job.yaml
#
# VERL 0.9's own trainer has all of DAPO. For an older VERL, give its DAPO script to `rdma-launch init --from`.
name: dapo
nodes: 4
gpus_per_node: 8
time: 2-00:00:00
rdma: require            # require | prefer | off
# partition: gpu
# python: /shared/envs/verl/bin/python   # needs verl[vllm,fsdp]
# env: {HF_HOME: /shared/hf}

verl:
  algorithm:
    adv_estimator: grpo
    # Dynamic sampling: a prompt whose answers are all right, or all wrong, teaches nothing and is replaced.
    filter_groups: {enable: true, metric: acc}
  data:
    train_files: data/math-aime/train.parquet
    val_files: data/math-aime/test.parquet
    train_batch_size: 512
    max_prompt_length: 2048
    max_response_length: 8192
    filter_overlong_prompts: true
  reward:
    reward_manager.name: dapo
    +reward_kwargs:
      max_resp_len: ${data.max_response_length}
      # Over its last `len` tokens, an answer loses up to `penalty_factor` of reward.
      overlong_buffer_cfg: {enable: true, len: 2048, penalty_factor: 1.0, log: false}
  actor_rollout_ref:
    model.path: Qwen/Qwen2.5-7B
    actor:
      strategy: fsdp2
      optim: {lr: 1e-6, lr_warmup_steps: 10, weight_decay: 0.1}
      ppo_mini_batch_size: 32
      use_dynamic_bsz: true
      ppo_max_token_len_per_gpu: 20480
      # The higher upper clip lets unlikely tokens grow, so that entropy does not collapse.
      clip_ratio_low: 0.2
      clip_ratio_high: 0.28
      clip_ratio_c: 10.0
      loss_agg_mode: token-mean
      use_kl_loss: false
      entropy_from_logits_with_chunking: true
    rollout:
      name: vllm
      n: 16
      tensor_model_parallel_size: 2
      gpu_memory_utilization: 0.7
      max_model_len: 10240
      max_num_batched_tokens: 10240
      val_kwargs: {n: 32, do_sample: true, temperature: 1.0, top_p: 0.7}
  trainer:
    total_epochs: 10       # prompts that are replaced use the data up too
    total_training_steps: 200
    test_freq: 10
    save_freq: 10
    max_actor_ckpt_to_keep: 2
