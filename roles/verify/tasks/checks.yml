---
- name: Check the node
  rdma_launch.cluster.verify_node:
    policy: "{{ _rdma_host.policy }}"
    management: "{{ _rdma_host.management }}"
    min_rate_gbps: "{{ _rdma_host.settings.rdma_min_rate_gbps }}"
    driver: "{{ _rdma_host.settings.rdma_driver_kind }}"
    driver_version: "{{ _rdma_host.settings.rdma_driver_version }}"
    driver_package: "{{ _rdma_host.settings.rdma_driver_package }}"
    gpus: "{{ rdma_gpus_per_node if 'compute' in _rdma_host.parts else none }}"
    gpu_driver_version: "{{ _rdma_host.settings.gpu_driver_version if _rdma_host.gpu_driver else none }}"
    slurm_node: "{{ _rdma_host.name if _verify_in_slurm else none }}"
    admitting: "{{ _verify_admitting }}"
    settle_s: "{{ _verify_patience_s }}"
  environment: "{{ _rdma_host.settings.health_environment }}"
  register: _verify_node

- name: Note how strictly to judge the node
  ansible.builtin.set_fact:
    _verify_change_only: "{{ _verify_lenient }}"

- name: Pair each node with a neighbour # noqa: run-once[task]
  rdma_launch.cluster.traffic_pairs:
    hosts: "{{ _verify_hosts }}"
    spare: "{{ _verify_spare }}"
    wanted: "{{ verify_traffic | bool }}"
  run_once: true
  register: _verify_pairs

- name: Test the rails with that neighbour
  vars:
    _verify_pair: "{{ _verify_pairs.pairs[inventory_hostname] | default({'partner': inventory_hostname}) }}"
  block:
    - name: Start the neighbour's end
      rdma_launch.cluster.traffic:
        end: far
        policy: "{{ _verify_pair.far_policy }}"
        management: "{{ _rdma_cluster.members[_verify_pair.partner].management }}"
        near_address: "{{ _rdma_host.address }}"
        far_address: "{{ _rdma_cluster.members[_verify_pair.partner].address }}"
        wait_s: "{{ 600 * (1 + ansible_play_batch | length // ansible_forks) }}"
      delegate_to: "{{ _verify_pair.partner }}"
      ignore_unreachable: true
      when: inventory_hostname in _verify_pairs.pairs
      register: _verify_far_end

    - name: Send traffic over each rail
      rdma_launch.cluster.traffic:
        end: near
        policy: "{{ _verify_pair.near_policy }}"
        management: "{{ _rdma_host.management }}"
        near_address: "{{ _rdma_host.address }}"
        far_address: "{{ _rdma_cluster.members[_verify_pair.partner].address }}"
        port: "{{ _verify_far_end.port }}"
        timeout_s: "{{ verify_timeout_s }}"
        min_gbps: "{{ _verify_pair.min_gbps }}"
      when: _verify_far_end.port is defined
      register: _verify_traffic

- name: Give the verdict # noqa: run-once[task]
  rdma_launch.cluster.verify_report:
    hosts: "{{ _verify_hosts }}"
    ignore: "{{ verify_ignore }}"
    file: "{{ _verify_file }}"
  run_once: true
  register: _verify_report

- name: Fail the nodes with errors
  ansible.builtin.fail:
    msg: "{{ _verify_report.errors[inventory_hostname] | join(', ') }}: see the table above."
  when: _verify_report.errors[inventory_hostname] | length > 0
