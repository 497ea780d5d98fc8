name: in-an-image
nodes: 2
gpus_per_node: 8
container:
  image: /shared/images/verl.sif
  mounts: [/shared/data:/data:ro]
command: [python, train.py]
