# Copy this file, edit it, and run: corral check --config corral.yaml
# Every key is optional. Those that are commented out show their defaults, or an example.
# docs/settings.md describes them all.

# listen: 127.0.0.1:11435          # 0.0.0.0:11435 serves other machines too

backends:
  - gpu-1                          # spelled as OLLAMA_HOST is
  - name: desktop
    url: http://gpu-2:11434
    labels: [gpu]
    keep_loaded: [llama3.2]        # in its memory from the start
    weight: 2                      # takes about twice the requests in flight
    # hours: ["Mon-Fri 18:00-08:00", "Sat,Sun"]   # otherwise it is its owner's
    # wake: {mac: "aa:bb:cc:dd:ee:ff"}            # when it is off, and needed
  - name: laptop
    url: laptop.local
    slots: 1                       # a hard cap; the default, auto, learns it
    tier: 1                        # used only while tier 0 is full or down
    models: ["llama3.2:*", "*embed*"]  # a large model is never sent to it, or pulled onto it
  # - llama-box:8080               # llama.cpp and OpenAI-compatible servers are recognised
  # - {url: ollama, discover: true}    # one backend for each address of this name

# routing:  {strategy: least-inflight}   # or fastest, or weighted
# queue:    {max_requests: 10000, timeout: 30m}
# health:   {interval: 2s, timeout: 2s, fall: 2, rise: 1}
# timeouts: {connect: 3s, first_byte: 30m, stall: 5m, shutdown: 60s}
# retries:  {attempts: 3, resume: true}
# limits:   {max_body: 64MiB, max_buffered: 1GiB}
# sync:     {auto: false}                # true copies models to the backends that lack them
# log:      {level: info, format: text}

# aliases:
#   assistant: {target: "llama3.1:70b", labels: [gpu], fallback: ["llama3.1:8b"], fallback_after: 20s}
#   "claude-*": {target: qwen3-coder, options: {num_ctx: 65536}}

# With no clients anyone may ask, and only this machine may administer.
# clients:
#   - {name: me, networks: [127.0.0.1, "::1"], admin: true, priority: high}
#   - {name: lab, networks: [192.168.1.0/24], max_concurrent: 8}
#   - {name: bot, key: change-me, models: [assistant], requests_per_minute: 60}
#   - {name: webui, key: change-me-too, user_header: X-OpenWebUI-User-Email, per_user: {tokens_per_day: 1000000}}

# conversations: {max_age: 30d, max_size: 8MiB}
# cluster: {url: "redis://valkey:6379"}
