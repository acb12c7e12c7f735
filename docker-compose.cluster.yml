# Two replicas and Valkey behind one port. See docs/cluster.md.
#   docker compose -f docker-compose.yml -f docker-compose.cluster.yml up -d
services:
  corral:
    ports: !reset []
    deploy:
      replicas: 2
    environment:
      CORRAL_CLUSTER__URL: redis://valkey:6379
      CORRAL_TRUSTED_PROXIES: 172.30.114.3
    depends_on: [valkey]

  valkey:
    image: valkey/valkey:8.1-alpine
    restart: unless-stopped
    command: [valkey-server, --appendonly, "yes", --appendfsync, always]
    volumes: ["valkey:/data"]

  front:
    image: haproxy:3.2-alpine
    restart: unless-stopped
    ports: ["127.0.0.1:11435:11435"]
    volumes: ["./config/compose/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro"]
    stop_grace_period: 70s
    networks:
      default:
        ipv4_address: 172.30.114.3

volumes:
  valkey:
