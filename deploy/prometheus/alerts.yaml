groups:
  - name: edge
    rules:
      # Scrape Edge in a job named "edge", or change the name here.
      - alert: EdgeDown
        expr: up{job="edge"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped"

      - alert: EdgeModelNotReady
        expr: edge_model_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} cannot infer; /v2/health/ready says why"

      - alert: EdgeUpdateFailed
        expr: edge_model_update_failed > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The latest update of {{ $labels.model }} did not take effect; `edge status` says why"

      - alert: EdgeWorkersRestarting
        expr: sum without (cause) (increase(edge_worker_restarts_total[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.model }} keep ending; `edge status` gives the causes"

      # On a machine that has no GPU, set `deviceType: cpu` or remove this rule.
      - alert: EdgeCpuFallback
        expr: edge_cpu_fallback_workers > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} fell back to the CPU; run `edge doctor`"

      # Malformed requests and callers that leave are not counted.
      # Here and below, `and edge_model_ready` leaves out Triton servers, which use the same names.
      - alert: EdgeRequestsFailing
        expr: |
          sum without (reason) (rate(nv_inference_request_failure{reason=~"REJECTED|BACKEND"}[5m]))
            / (rate(nv_inference_request_success[5m]) + sum without (reason) (rate(nv_inference_request_failure[5m])))
            > 0.05 and edge_model_ready
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} refuses or fails over 5% of its requests"

      - alert: EdgeQueueSlow
        expr: |
          rate(nv_inference_queue_duration_us[5m]) / rate(nv_inference_request_success[5m]) > 1e6
            and edge_model_ready
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait over 1 s for {{ $labels.model }}; add workers or replicas"

      - alert: EdgePayloadsLost
        expr: rate(edge_payload_dropped_calls_total[5m]) + rate(edge_payload_failed_calls_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The payload processor {{ $labels.processor }} is losing calls"

      # For certificates that live under a month, shorten the week.
      - alert: EdgeCertificateExpiring
        expr: edge_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The server's TLS certificate expires within a week"

      - alert: EdgeCredentialReloadFailed
        expr: edge_credential_reload_failed > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The files for {{ $labels.credential }} cannot be used, so a restart would fail; `edge status` says why"
