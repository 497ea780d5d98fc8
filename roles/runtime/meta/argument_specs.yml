---
argument_specs:
  inventory:
    short_description: The launcher, the site file, and a default environment for jobs
    options:
      runtime_env:
        type: dict
        default: {}
        description: Variables for every job.
      runtime_interface:
        type: str
        description: The interface for Ray, and for NCCL's and Gloo's sockets. Unset, each job finds it.
      runtime_python:
        type: str
        description: An environment that exists, as the default for jobs.
      runtime_cpus_per_gpu:
        type: int
        description: For a job that does not say.
      runtime_memory_per_gpu_mib:
        type: int
        description: For a job that does not say.
      runtime_verl:
        type: bool
        default: false
        description: Builds an environment with the pinned VERL on compute and login hosts, as the default for jobs.
      runtime_verl_requirements:
        type: list
        default: []
        description: In place of the pins that the launcher is tested with.
        elements: str
      runtime_verl_extra_requirements:
        type: list
        default: []
        description: Added to them, such as a vLLM that fits.
        elements: str
      runtime_verl_python:
        type: str
        description: Python 3.11 or 3.12, to build it with. Debian 13 and Ubuntu 22.04 need it set.
