# Prometheus alert rules. docs/troubleshooting.md has the remedy for each fallback reason.
groups:
  - name: nixl-connector
    rules:
      - alert: KvHandOffsFailing
        expr: |
          sum by (instance, reason) (rate(vllm:nixl_fallbacks_total{reason!~"reset|weights"}[5m]))
            > on (instance) group_left 0.01 * sum by (instance) (rate(vllm:nixl_bytes_transferred_count[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the requests on {{ $labels.instance }} get no KV ({{ $labels.reason }})."
          description: The engine's log has the cause and the remedy.
      - alert: KvWrongBytes
        expr: increase(vllm:nixl_fallbacks_total{reason="checksum"}[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "KV was damaged on its way to {{ $labels.instance }}."
          description: Run `nixl-connector conformance` across that link.
      - alert: KvNeverClaimed
        expr: rate(vllm:nixl_num_kv_expired_reqs_total[5m]) + rate(vllm:nixl_evicted_holds_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "No peer asks for the KV that {{ $labels.instance }} holds."
          description: The router may be dropping kv_transfer_params. On a multi-turn decode engine this is normal.
      - alert: KvTransfersSlow
        expr: |
          histogram_quantile(0.9,
            sum by (instance, le) (rate(vllm:nixl_phase_seconds_bucket{phase="exposed"}[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests on {{ $labels.instance }} wait over 0.5 s for their KV."
          description: UCX may have fallen back to TCP. Run `nixl-connector doctor --peer HOST:PORT`.
      - alert: KvBlocksQuarantined
        expr: min_over_time(vllm:nixl_quarantined_blocks[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A peer has left writes to {{ $labels.instance }} unfinished."
          description: The blocks stay out of use until that prefill engine is reachable again, or is ended.
      - alert: KvSideChannelStrangers
        expr: rate(vllm:nixl_dropped_messages_total{reason!="repeated"}[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops traffic on its side channel ({{ $labels.reason }})."
          description: An engine has another NIXL_CONNECTOR_SECRET, or something else is using the port.
