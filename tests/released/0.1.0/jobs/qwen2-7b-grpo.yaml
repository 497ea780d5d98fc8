# The reference run: GRPO with FSDP and vLLM, Qwen2-7B on GSM8K, on 8 nodes of 8 GPUs.
#
#   python prepare_data.py gsm8k
#   rdma-launch submit job.yaml
#
name: qwen2-7b-grpo
nodes: 8
gpus_per_node: 8
time: 4:00:00
rdma: require            # require | prefer | off
# partition: gpu
# sbatch: {constraint: a100}
# python: /shared/envs/verl/bin/python   # needs verl[vllm,fsdp]
# env: {HF_HOME: /shared/hf}

verl:
  algorithm.adv_estimator: grpo
  data:
    train_files: data/gsm8k/train.parquet
    val_files: data/gsm8k/test.parquet
    train_batch_size: 512
    max_prompt_length: 1024
    max_response_length: 2048
    filter_overlong_prompts: true
  actor_rollout_ref:
    model.path: Qwen/Qwen2-7B-Instruct
    actor:
      strategy: fsdp2
      optim.lr: 1e-6
      ppo_mini_batch_size: 128
      use_kl_loss: true
      use_dynamic_bsz: true
      ppo_max_token_len_per_gpu: 4096
      ppo_micro_batch_size_per_gpu: 4   # the micro batches apply only with use_dynamic_bsz: false
    ref.log_prob_micro_batch_size_per_gpu: 4
    rollout:
      name: vllm
      n: 8
      tensor_model_parallel_size: 2
      gpu_memory_utilization: 0.6
      log_prob_micro_batch_size_per_gpu: 4
  trainer:
    total_epochs: 15
    test_freq: 10
    save_freq: 20
    max_actor_ckpt_to_keep: 2
