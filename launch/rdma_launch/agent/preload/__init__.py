"""Imports torch and VERL's other libraries once on each node, and forks the job's Python processes from there."""

# Marks a line of the server's output that the job's owner should see.
NOTICE = "rdma-launch notice: "
SERVER_NAME = "rl-preload"
# Precedes the id of the process that serves, once it has imported all that it can.
SERVING = "serving as process "

# One that proves unfit is dropped with all after it, so the basic ones come first. An absent one is passed over.
# VERL itself is missing, because it asks CUDA for its devices as it is imported.
VERLS_LIBRARIES = (
    "ray",
    "numpy.random",
    "torch",
    "pandas",
    "torch._dynamo",
    "torch.distributed.tensor",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint",
    "tensordict",
    "hydra",
    "fastapi",
    "uvicorn",
    "aiohttp",
    "torchdata.stateful_dataloader",
    "datasets",
    "transformers",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.processing_utils",
    "peft",
)
# Smaller ones, which not every version has in this form.
VERLS_OTHER_LIBRARIES = (
    "ray.util.state",
    "zmq.asyncio",
    "msgspec",
    "transformers.models.auto.image_processing_auto",
    "transformers.video_processing_utils",
    "transformers.trainer_pt_utils",
)
# Each is a step further into vLLM, and so likelier to look at the GPUs.
VLLM = (
    ("vllm", "networkx", "openai", "compressed_tensors"),
    ("vllm.v1.engine.async_llm",),
    ("vllm.entrypoints.openai.api_server",),
    ("vllm.v1.worker.gpu_worker",),
)
