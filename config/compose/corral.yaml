# Corral's settings under docker-compose. After a change: docker compose kill -s HUP corral
backends:
  - {name: ollama-1, url: "ollama-1"}
  - {name: ollama-2, url: "ollama-2"}

clients:
  # This machine, as it appears through the published port (the second is Docker Desktop's).
  - {name: owner, networks: [172.30.114.1, 192.168.65.1], admin: true, priority: high}
  # Other containers on this network, such as Open WebUI.
  - {name: containers, networks: [172.30.114.128/25]}
  # It reads the metrics with no key, and may use no model.
  - {name: prometheus, networks: [172.30.114.2], models: []}
  # Anyone else needs a key: docker compose run --rm corral key NAME
