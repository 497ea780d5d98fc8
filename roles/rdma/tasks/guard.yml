---
- name: Ask Slurm which jobs the change would end # noqa: run-once[task]
  rdma_launch.cluster.job_guard:
    slurm_conf: "{{ _rdma_cluster.guard.slurm_conf | default(none) }}"
    fatal_change: "{{ _rdma_cluster.guard.fatal_change | default(none) }}"
    leaving: "{{ _rdma_cluster.guard.leaving | default([]) if not _rdma_closing or ansible_check_mode else [] }}"
    close: "{{ _rdma_closing and _rdma_cluster.guard.close }}"
  delegate_to: "{{ _rdma_cluster.guard.host | default(inventory_hostname) }}"
  environment: "{{ _rdma_host.settings.health_environment }}"
  when: _rdma_cluster.guard.host is defined
  run_once: true
  any_errors_fatal: true
