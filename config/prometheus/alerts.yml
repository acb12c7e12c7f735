groups:
  - name: corral
    rules:
      - alert: CorralDown
        expr: absent(up{job="corral"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations: {summary: No Corral answers.}
      - alert: CorralBackendDown
        expr: >
          max by (backend) (corral_backend_up) == 0
          unless max by (backend) (corral_backend_asleep + corral_backend_paused) > 0
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "Backend {{ $labels.backend }} is down or ejected."}
      - alert: CorralBackendWillNotWake
        expr: max by (backend) (corral_problem{kind="wake"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.backend }} did not wake. Check its power, and its wake hook."}
      - alert: CorralBackendCannotLoad
        expr: max(corral_problem{kind="load"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A backend cannot load one of its models. See corral status."}
      - alert: CorralRequestsFailing
        expr: >
          sum(rate(corral_requests_total{outcome=~"error|timeout"}[5m]))
          / sum(rate(corral_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 5% of requests fail.}
      - alert: CorralQueueSlow
        expr: max(corral_queue_longest_wait_seconds) > 600
        for: 5m
        labels: {severity: warning}
        annotations: {summary: A request has been queued for over ten minutes.}
      - alert: CorralClusterStoreDown
        expr: min(corral_cluster_up) == 0
        for: 1m
        labels: {severity: warning}
        annotations: {summary: A replica cannot reach the cluster's store.}
      - alert: CorralBackendHung
        expr: max by (backend) (corral_problem{kind="hung"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.backend }} answers probes, but no request. Restart its Ollama."}
      - alert: CorralBackendGivesGarbage
        expr: max by (backend) (corral_problem{kind="garbage"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.backend }} gives garbage where others answer. Restart its Ollama."}
      - alert: CorralBackendOnCpu
        expr: max by (backend) (corral_problem{kind="cpu"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.backend }} is running on its CPU. Check its GPU driver and memory."}
      - alert: CorralModelsDiffer
        expr: max by (backend) (corral_problem{kind=~"empty|stale"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.backend }} has no models, or an outdated one. Run corral sync."}
      - alert: CorralPromptsCut
        expr: max(corral_problem{kind="truncated"}) == 1
        labels: {severity: warning}
        annotations: {summary: "A prompt was too long for every backend, and was cut. See corral status."}
      - alert: CorralLogNotRead
        expr: sum(increase(corral_log_lines_dropped_total[5m])) > 0
        labels: {severity: warning}
        annotations: {summary: Log lines are being dropped. Check the program that reads them.}
