# Gives each Ollama server one NVIDIA GPU. It needs the NVIDIA Container Toolkit. See docs/docker.md.
services:
  ollama-1:
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${GPU_1:-0}"], capabilities: [gpu]}]

  ollama-2:
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["${GPU_2:-1}"], capabilities: [gpu]}]
