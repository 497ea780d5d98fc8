---
- name: Verify every node
  vars:
    # verify.yml changes nothing.
    _verify_admitting: "{{ _verify_after_change | default(false) and 'compute' in _rdma_host.parts }}"
    _verify_held: >-
      {{ _rdma_host.facts.unverified or _verify_held_after_batch | default(false) or inventory_hostname in _rdma_cluster.slurm.newcomers }}
  block:
    - name: Run the checks
      ansible.builtin.import_tasks: checks.yml
      vars:
        _verify_hosts: "{{ ansible_play_hosts_all }}"
        _verify_spare: "{{ _rdma_cluster.members | rdma_launch.cluster.with_part('fabric') | reject('in', ansible_play_hosts_all) | list }}"
        _verify_in_slurm: "{{ _rdma_host.settings.slurm_enabled and 'compute' in _rdma_host.parts }}"
        _verify_lenient: false
        _verify_patience_s: "{{ verify_settle_s if _verify_after_change | default(false) else 0 }}"
        _verify_file: "{{ verify_report_file }}"

    - name: Stop at a new node that could send no traffic
      ansible.builtin.fail:
        msg: It stays drained until its traffic is tested. Run again when its partner is up.
      when: _verify_admitting and _verify_held and inventory_hostname in _verify_report.untested

    - name: Put a node that has passed in service
      ansible.builtin.import_role: {name: rdma_launch.cluster.maintenance, tasks_from: admit}
      when: _verify_admitting and _verify_held
  always:
    - name: Drain a node that has failed
      rdma_launch.cluster.maintenance:
        state: held
        node: "{{ _rdma_host.name }}"
        why: "{{ _verify_faults | join(', ') }}"
      environment: "{{ _rdma_host.settings.health_environment }}"
      vars:
        _verify_nodes: "{{ _rdma_cluster.members | rdma_launch.cluster.with_part('compute') }}"
        _verify_faults: >-
          {{ (_verify_report.errors if _verify_held else _verify_report | rdma_launch.cluster.own_faults(_verify_nodes))[inventory_hostname] }}
      when:
        - _verify_admitting and (_verify_held or _rdma_host.settings.verify_drain)
        - _verify_report.errors[inventory_hostname] | default([]) | length > 0
        - _verify_faults | length > 0
