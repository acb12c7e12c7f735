global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: corral
    # By DNS, so that each replica is scraped. Elsewhere, name them under static_configs, and give
    # a client's key as `authorization: {credentials: KEY}`.
    dns_sd_configs:
      - {names: [corral], type: A, port: 11435, refresh_interval: 10s}
