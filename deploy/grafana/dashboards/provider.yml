apiVersion: 1
providers:
  - name: streamkm
    options: {path: /etc/grafana/provisioning/dashboards}
