# Corral in front of two Ollama servers, watched by Prometheus and Grafana. See docs/docker.md.
name: corral

x-ollama: &ollama
  image: ollama/ollama:${OLLAMA_VERSION:-latest}
  restart: unless-stopped

services:
  corral:
    build: .
    restart: unless-stopped
    ports: ["127.0.0.1:11435:11435"]
    environment:
      CORRAL_CONFIG: /etc/corral/corral.yaml
    volumes:
      - ./config/compose:/etc/corral:ro
      - conversations:/data
    stop_grace_period: 70s # longer than timeouts.shutdown

  ollama-1:
    <<: *ollama
    volumes: ["ollama-1:/root/.ollama"]

  ollama-2:
    <<: *ollama
    volumes: ["ollama-2:/root/.ollama"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./config/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    networks:
      default:
        ipv4_address: 172.30.114.2 # by which Corral knows it

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3001:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/corral.json
    volumes:
      - ./config/grafana/datasource.yaml:/etc/grafana/provisioning/datasources/corral.yaml:ro
      - ./config/grafana/provider.yaml:/etc/grafana/provisioning/dashboards/corral.yaml:ro
      - ./config/grafana/dashboard.json:/etc/grafana/dashboards/corral.json:ro

networks:
  default:
    ipam:
      config:
        - subnet: 172.30.114.0/24
          gateway: 172.30.114.1
          ip_range: 172.30.114.128/25 # so that the fixed addresses stay free

volumes:
  conversations:
  ollama-1:
  ollama-2:
  prometheus:
