---
runtime_env: {}
runtime_interface: null
runtime_python: null
runtime_cpus_per_gpu: null
runtime_memory_per_gpu_mib: null
runtime_verl: false
runtime_verl_requirements: []
runtime_verl_extra_requirements: []
runtime_verl_python: null
