---
- name: Load IPoIB
  rdma_launch.cluster.component:
    name: ipoib
    files:
      - {path: /etc/modules-load.d/rdma-launch-ipoib.conf, content: "ib_ipoib\n"}
    kernel_modules: [ib_ipoib]
  when: infiniband_ipoib | bool and _rdma_host.policy.fabric | default('') == 'infiniband'

# NVIDIA's driver brings its own opensm, so while that is pending this waits for the node's batch.
- name: Run the subnet manager
  ansible.builtin.import_tasks: subnet_manager.yml
  when: _rdma_driver_plan.pending | default([]) | length == 0 or ansible_check_mode
