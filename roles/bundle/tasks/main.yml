---
- name: Deliver the bundle
  when: _rdma_host.settings.bundle_file is truthy and _rdma_host.facts.bundle_sha256 != bundle_sha256 | lower
  block:
    - name: Make room for the bundle
      ansible.builtin.file: {path: /var/lib/rdma-launch, state: directory, mode: "0755"}

    - name: Copy the bundle
      ansible.builtin.copy:
        src: "{{ _rdma_host.settings.bundle_file | realpath }}"
        dest: /var/lib/rdma-launch/bundle.tar
        mode: "0600"
      diff: false

    - name: Verify and unpack the bundle
      rdma_launch.cluster.bundle:
        state: unpacked
        archive: /var/lib/rdma-launch/bundle.tar
        sha256: "{{ bundle_sha256 }}"
