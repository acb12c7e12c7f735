apiVersion: 1
providers:
  - name: Corral
    type: file
    options: {path: /etc/grafana/dashboards}
