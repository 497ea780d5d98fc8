# PPO with a critic and a reward model, FSDP and vLLM: Qwen2.5-7B on HH-RLHF, on 2 nodes of 8 GPUs.
#
#   python prepare_data.py hh-rlhf
#   rdma-launch submit job.yaml
#
name: ppo-reward-model
nodes: 2
gpus_per_node: 8
time: 12:00:00
rdma: require            # require | prefer | off
# partition: gpu
# python: /shared/envs/verl/bin/python   # needs verl[vllm,fsdp]
# env: {HF_HOME: /shared/hf}

verl:
  algorithm:
    adv_estimator: gae   # this turns the critic on
    use_kl_in_reward: true
  data:
    train_files: data/hh-rlhf/train.parquet
    val_files: data/hh-rlhf/test.parquet
    train_batch_size: 512
    max_prompt_length: 1024
    max_response_length: 1024
    filter_overlong_prompts: true
  actor_rollout_ref:
    model.path: Qwen/Qwen2.5-7B-Instruct
    actor:
      strategy: fsdp2
      optim.lr: 1e-6
      ppo_mini_batch_size: 128
      use_dynamic_bsz: true
      ppo_max_token_len_per_gpu: 12288
    rollout:
      name: vllm
      tensor_model_parallel_size: 2
      gpu_memory_utilization: 0.5
  critic:
    strategy: fsdp2      # it does not follow the actor's
    model.path: ${actor_rollout_ref.model.path}
    optim.lr: 1e-5
  reward.reward_model:   # it shares the trainer's GPUs, and scores after generation
    enable: true
    model_path: Skywork/Skywork-Reward-Llama-3.1-8B
    rollout:
      name: vllm
      tensor_model_parallel_size: 1
      gpu_memory_utilization: 0.5
      prompt_length: 4096
  trainer:
    total_epochs: 1
    critic_warmup: 5
    val_before_train: false
    save_freq: 20
    max_actor_ckpt_to_keep: 2
    max_critic_ckpt_to_keep: 2
