name: count
gpus_per_node: 0
runner: none
env: {LAST: 4}
command: [python, count.py]
