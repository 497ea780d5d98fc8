---
- name: Sum up a dry run
  hosts: controller:login:compute:subnet_manager
  gather_facts: false
  become: false
  tags: [always]
  tasks:
    - name: Say what a real run would change # noqa: run-once[task]
      rdma_launch.cluster.summary:
        hosts: "{{ ansible_play_hosts_all }}"
      when: ansible_check_mode
      run_once: true
