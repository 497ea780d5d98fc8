# GRPO on the CPU with a pretrained model: SmolLM2-135M on GSM8K, with VERL's own reward.
#
#   python prepare_data.py gsm8k-one-shot
#   hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir data/model --include '*.json' --include '*.safetensors'
#   rdma-launch submit job.yaml --local
#
# A model this small seldom solves a problem. The job shows that a real checkpoint and data set go through.
name: smollm-gsm8k
gpus_per_node: 0
time: 1:00:00

verl:
  algorithm.adv_estimator: grpo
  data:
    train_files: data/gsm8k-one-shot/train.parquet
    val_files: data/gsm8k-one-shot/test.parquet
    train_batch_size: 4
    max_prompt_length: 192
    max_response_length: 32
    filter_overlong_prompts: true
    seed: 1
  actor_rollout_ref:
    model.path: ./data/model
    model.enable_gradient_checkpointing: false
    actor:
      optim.lr: 1e-6
      ppo_mini_batch_size: 4
      use_dynamic_bsz: true
      ppo_max_token_len_per_gpu: 1024
      use_torch_compile: false
      fsdp_config.use_torch_compile: false
    rollout:
      n: 4
      temperature: 0.7
  trainer:
    total_training_steps: 3
    val_before_train: false
