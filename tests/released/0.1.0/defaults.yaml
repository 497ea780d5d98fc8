account: my-project
partition: gpu
hcas: [mlx5_0, mlx5_1]
run_root: $SCRATCH/runs
env: {HF_HOME: /shared/hf}
