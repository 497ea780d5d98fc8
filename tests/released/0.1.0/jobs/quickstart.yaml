# GRPO on a laptop's CPU: a tiny model learns to say "yes". Needs no download.
#
#   rdma-launch submit job.yaml --local
#
# On a cluster, drop --local and add --set nodes=2. For a GPU, add --set gpus_per_node=1.
name: quickstart
nodes: 1
gpus_per_node: 0         # 0 means CPU
time: 0:30:00
rdma: prefer             # require | prefer | off

# Shell, run once before the job, in this folder. Here it builds the model and the prompts.
setup:
  - '"$RDMA_LAUNCH_PYTHON" make_toy_task.py'

# VERL's own keys, nested or dotted. The launcher adds node and GPU counts, the checkpoint folder and a logger.
verl:
  algorithm.adv_estimator: grpo
  data:
    train_files: data/toy/train.parquet
    val_files: data/toy/test.parquet
    train_batch_size: 8
    max_prompt_length: 16
    max_response_length: 4
    dataloader_num_workers: 0
    seed: 1
  actor_rollout_ref:
    model:
      path: ./data/toy/model
      use_remove_padding: false
      enable_gradient_checkpointing: false
      +override_config.attn_implementation: sdpa   # + adds a key that VERL's config lacks
    actor:
      strategy: fsdp2
      optim.lr: 1e-2
      ppo_mini_batch_size: 8
      use_dynamic_bsz: true
      use_torch_compile: false
      fsdp_config.use_torch_compile: false
    rollout:
      name: transformers   # the kit's own engine; real jobs use vllm
      n: 4
      agent.num_workers: 1
  reward:
    num_workers: 1
    custom_reward_function.path: reward.py
  transfer_queue.backend.SimpleStorage.num_data_storage_units: 1
  trainer:
    total_training_steps: 12
    val_before_train: false
