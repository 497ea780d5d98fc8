# GRPO with FSDP and vLLM: Qwen2.5-1.5B on GSM8K, on one node of 8 GPUs.
#
#   python prepare_data.py gsm8k
#   rdma-launch submit job.yaml
#
name: grpo-fsdp
nodes: 1
gpus_per_node: 8         # unset, CPUs and memory are the same share of the node
time: 4:00:00
rdma: prefer             # require | prefer | off
# partition: gpu
# account: my-project
# python: /shared/envs/verl/bin/python   # needs verl[vllm,fsdp]
# setup: ["module load cuda"]
# env: {HF_HOME: /shared/hf}

# VERL's own keys, nested or dotted. The launcher adds node and GPU counts, the checkpoint folder and a logger.
verl:
  algorithm.adv_estimator: grpo
  data:
    train_files: data/gsm8k/train.parquet
    val_files: data/gsm8k/test.parquet
    train_batch_size: 256
    max_prompt_length: 512
    max_response_length: 1024
    filter_overlong_prompts: true
  actor_rollout_ref:
    model.path: Qwen/Qwen2.5-1.5B-Instruct
    actor:
      strategy: fsdp2
      optim.lr: 1e-6
      ppo_mini_batch_size: 64
      use_dynamic_bsz: true
      ppo_max_token_len_per_gpu: 16384
      use_kl_loss: true
    rollout:
      name: vllm
      n: 8
      tensor_model_parallel_size: 1
      gpu_memory_utilization: 0.6
  trainer:
    total_epochs: 5
    test_freq: 10
    save_freq: 20
    max_actor_ckpt_to_keep: 2
