---
- name: Remove the firewall's openings
  rdma_launch.cluster.firewall:
    state: absent

- name: Stop our services, and put the files back as they were
  rdma_launch.cluster.uninstall:
    slurm_stays: "{{ not _rdma_host.settings.slurm_enabled }}"
    packages: "{{ _rdma_host.settings.uninstall_packages and _rdma_purpose == 'uninstall' }}"
    expel: "{{ _rdma_purpose == 'decommission' }}"
  register: _uninstall_done

- name: Say which packages stay
  ansible.builtin.debug:
    msg: "Other packages need these, so they stay: {{ _uninstall_done.packages_needed_by_others | join(', ') }}"
  when: _uninstall_done.packages_needed_by_others | default([]) | length > 0
