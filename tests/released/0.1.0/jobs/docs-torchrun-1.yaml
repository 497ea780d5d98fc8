name: ddp
nodes: 2
gpus_per_node: 8
runner: torchrun
rdma: require
command: [python, train.py, --epochs, 3]
