name: my-run
nodes: 2
gpus_per_node: 8
time: 4:00:00
sbatch: {constraint: a100, exclusive: true}
setup: ["module load cuda"]
env: {HF_HOME: /shared/hf}
command: [python, train.py, --lr, 1e-6]
