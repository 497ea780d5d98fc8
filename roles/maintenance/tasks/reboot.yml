---
- name: Reboot, and finish the GPU driver
  when: _rdma_driver_applied.reboot | default(false) or _gpu_driver_applied.reboot | default(false)
  block:
    - name: Reboot
      ansible.builtin.reboot:
        reboot_timeout: 1800

    - name: Start the GPU driver's services
      ansible.builtin.include_role: {name: rdma_launch.cluster.gpu_driver, tasks_from: apply}
