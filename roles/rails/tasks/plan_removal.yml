---
- name: Find what to undo on the rails
  rdma_launch.cluster.rails:
    stage: plan
    remove: true
  register: _rails_state
