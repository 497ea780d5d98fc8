---
- name: Give the node its RDMA driver
  when: "'fabric' in _rdma_host.parts"
  block:
    - name: Install the tools, and lift the limit on locked memory
      rdma_launch.cluster.component:
        name: rdma
        packages: "{{ _rdma_driver_packages }}"
        sources: "{{ _rdma_sources }}"
        files:
          - path: /etc/security/limits.d/zz-rdma-launch.conf
            content: "* - memlock unlimited\nroot - memlock unlimited\n"
            when: "{{ 'memlock' not in _rdma_host.settings.rdma_keep }}"
          - path: /etc/systemd/system/slurmd.service.d/rdma-launch-memlock.conf
            content: "[Service]\nLimitMEMLOCK=infinity\n"
            when: "{{ 'memlock' not in _rdma_host.settings.rdma_keep }}"
          - path: /etc/modules-load.d/rdma-launch.conf
            state: "{{ 'file' if _rdma_driver_modules else 'absent' }}"
            content: "{{ _rdma_driver_modules | join('\n') }}\n"
          - path: /etc/udev/rules.d/60-rdma-persistent-naming.rules
            content: "# rdma-launch: devices keep the kernel's names, which the site file uses.\n"
            when: "{{ rdma_driver_kind == 'inbox' and _rdma_host.facts.kernel_device_names }}"
        kernel_modules: "{{ _rdma_driver_modules }}"
        services:
          - {name: slurmd, state: unchanged, on_change: lift_memlock, when: "{{ 'memlock' not in _rdma_host.settings.rdma_keep }}"}

    - name: Add the repository that has DKMS
      ansible.builtin.import_role: {name: rdma_launch.cluster.rdma, tasks_from: epel}
      when: rdma_driver_kind == 'doca'

    - name: Compare NVIDIA's driver with the pinned version
      rdma_launch.cluster.ofed: {stage: plan}
      module_defaults:
        rdma_launch.cluster.ofed: "{{ _rdma_driver_ofed }}"
      when: _rdma_driver_is_nvidias
      register: _rdma_driver_plan

    - name: Fetch NVIDIA's driver, while jobs still run
      ansible.builtin.import_tasks: fetch.yml
      when: _rdma_driver_plan.pending | default([]) | length > 0 and not ansible_check_mode
