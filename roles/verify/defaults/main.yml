---
verify_traffic: true
verify_min_bandwidth_gbps: 100
verify_timeout_s: 10
verify_settle_s: 120
verify_drain: true
verify_ignore: []
verify_report_file: null
