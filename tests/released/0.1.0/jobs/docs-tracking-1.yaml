name: tracked
gpus_per_node: 8
profile: {tool: torch, steps: [5], ranks: [0, 1]}
verl:
  trainer.logger: [console, wandb, tensorboard]
  trainer.project_name: my-project
  actor_rollout_ref.model.path: Qwen/Qwen2-7B-Instruct
