"""One rank of checked all-reduces. Usage: all_reduce.py [FILE TEXT]...

The second rank writes each text to its file before NCCL starts, which is after the kit's preflight.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

if os.environ["RANK"] == "1":
    for file, text in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        Path(file).write_text(text)
dist.init_process_group("nccl")
rank, ranks = dist.get_rank(), dist.get_world_size()
right = []
# NCCL has another protocol for each of these sizes.
for size in (1, 4096, 1 << 21):
    pattern = (torch.arange(size) % 1000).float()
    data = (pattern * (rank + 1)).cuda()
    dist.all_reduce(data)
    # A CUDA call that blocks would hold up the software verbs' own copies of GPU memory.
    while not torch.cuda.current_stream().query():
        time.sleep(0.01)
    right.append(torch.equal(data.cpu(), pattern * sum(range(1, ranks + 1))))
dist.destroy_process_group()
print("RESULT", json.dumps({"right": right, "gin_type": os.environ.get("NCCL_GIN_TYPE")}))
