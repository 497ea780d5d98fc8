---
- name: Run Grafana
  when: "'grafana' in _rdma_monitoring"
  block:
    - name: Get Grafana's package
      ansible.builtin.import_tasks: install.yml

    - name: Configure and start Grafana
      rdma_launch.cluster.component:
        name: grafana
        files:
          - path: /etc/grafana/admin-password
            secret_base64: "{{ grafana_admin_password | string | b64encode if grafana_admin_password else none }}"
            random_bytes: 16
            random_as_hex: true
            group: grafana
            mode: "0640"
          - path: /etc/grafana/provisioning/datasources/rdma-launch.yaml
            content: "{{ _grafana_data_sources | to_nice_yaml(indent=2) }}"
          - path: /etc/grafana/provisioning/dashboards/rdma-launch.yaml
            content: "{{ _grafana_providers | to_nice_yaml(indent=2) }}"
          - path: "{{ _grafana_dashboards }}/fabric.json"
            content: "{{ lookup('ansible.builtin.file', role_path ~ '/../monitoring/files/fabric.json') }}\n"
          - path: "{{ _grafana_dashboards }}/training.json"
            content: "{{ lookup('ansible.builtin.file', role_path ~ '/../monitoring/files/training.json') }}\n"
          - path: /etc/systemd/system/grafana-server.service.d/rdma-launch.conf
            content: |
              {{ _rdma_cluster.members | rdma_launch.cluster.grafana_visitors(inventory_hostname, _rdma_host.settings) | rdma_launch.cluster.fenced_unit }}
              Environment=GF_SERVER_HTTP_ADDR={{ _rdma_host.address }} GF_SERVER_HTTP_PORT={{ _rdma_monitoring.grafana }}
              Environment=GF_SECURITY_ADMIN_PASSWORD=$__file{/etc/grafana/admin-password}
              Environment=GF_USERS_ALLOW_SIGN_UP=false GF_AUTH_ANONYMOUS_ENABLED=false
              Environment=GF_ANALYTICS_REPORTING_ENABLED=false GF_ANALYTICS_CHECK_FOR_UPDATES=false
              Environment=GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES=false GF_PLUGINS_PREINSTALL_DISABLED=true
              # The packages put the Prometheus plug-in here, but the unit of 13.2.0 does not say so.
              Environment=GF_PATHS_BUNDLED_PLUGINS=/var/lib/grafana/plugins-bundled
        services: [{name: grafana-server}]
        # If this fails, the next run asks again.
        commands:
          - - env
            - PYTHONPATH=/opt/rdma-launch/kit
            - /usr/bin/python3
            - -m
            - rdma_launch.host.grafana
            - "{{ _rdma_host.address }}:{{ _rdma_monitoring.grafana }}"
            - /etc/grafana/admin-password
