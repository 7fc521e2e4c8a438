# Prometheus alert rules. docs/runbook.md has the remedy for each.
# They need one job for each fleet and a `side` on each target, as prometheus.yaml gives them.
groups:
  - name: nixl-connector
    rules:
      - alert: KvSideDown
        # A side whose pods have all left discovery has no `up` any more, so this looks back a day.
        expr: |
          max by (job, side) (max_over_time(up{side=~"prefill|decode|router"}[1d])) == 1
            unless max by (job, side) (up{side=~"prefill|decode|router"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Nothing answers on the {{ $labels.side }} side of {{ $labels.job }}."
          description: Without prefill engines, prompts are computed on decode engines. Without the others, requests fail.
      - alert: KvEngineDown
        # A new target has 30 minutes to load its model.
        expr: |
          up{side=~"prefill|decode|router"} == 0
            and (max_over_time(up{side!=""}[30m]) == 1 or up{side!=""} offset 30m)
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} ({{ $labels.side }}) does not answer."
          description: Read the end of its log, and replace it.
      - alert: KvEnginesMissing
        # The median, as a rolling update has an extra pod for a while.
        expr: |
          count by (job, side) (up{side=~"prefill|decode"})
            < quantile_over_time(0.5, count by (job, side) (up{side=~"prefill|decode"})[4h:1m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} is down to {{ $value }} {{ $labels.side }} engines."
          description: Look for a pod that waits for a GPU. If you have scaled down, silence this for two hours.
      - alert: KvEngineLeftOut
        # An average, as the router lets a failing engine back in from time to time.
        expr: |
          max by (job, side, url) (
            sum without (state) (avg_over_time(nixl_router_engine_state{state!~"up|draining"}[5m]))
          ) > 0.5 and on (job, url) nixl_router_engine_state
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The router leaves out the {{ $labels.side }} engine {{ $labels.url }}."
          description: The router's log has the cause.
      - alert: KvEngineListStale
        expr: nixl_router_engine_list_stale == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The router {{ $labels.instance }} cannot read its engines file, or resolve a name."
          description: It does not follow engines that are added or drained. Its log has the cause.
      - alert: KvRequestsFailing
        expr: |
          sum by (job) (
            rate(nixl_router_requests_total{status=~"5.."}[5m]) or rate(nixl_router_cut_streams_total[5m])
          ) > 0.01 * sum by (job) (rate(nixl_router_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the requests to {{ $labels.job }} fail or are cut off."
          description: The router's log names the engine and the cause.
      - alert: KvPromptsComputedOnDecode
        # A decode engine always computes a prompt's last token. If a router other than ours skips the
        # prefill of short prompts, raise the 1 to its threshold. What ours skips by choice is excused,
        # when that explains most of the requests that loaded nothing.
        expr: |
          (
            sum by (job, instance) (rate(vllm:prompt_tokens_by_source_total{side="decode", source="local_compute"}[5m]))
              - 1 * sum by (job, instance) (rate(vllm:time_to_first_token_seconds_count{side="decode"}[5m]))
          ) > 0.2 * sum by (job, instance) (
            rate(vllm:prompt_tokens_by_source_total{side="decode", source!="local_cache_hit"}[5m])
          )
          unless on (job) (
            sum by (job) (
              rate(nixl_router_without_prefill_total{reason!~"no_prefill_engine|prefill_failed|load_failed"}[5m])
            ) > 0
          ) > 0.5 * (
            sum by (job) (rate(vllm:time_to_first_token_seconds_count{side="decode"}[5m]))
              - sum by (job) (rate(vllm:nixl_bytes_transferred_count{side="decode"}[5m]))
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The decode engine {{ $labels.instance }} computes over 20% of its uncached prompt tokens."
          description: The prefill engines are gone, hand-offs fail, or the router does not disaggregate.
      - alert: KvRouterWithoutPrefill
        expr: |
          sum by (job, reason) (
            rate(nixl_router_without_prefill_total{reason=~"no_prefill_engine|prefill_failed|load_failed"}[5m])
          ) > on (job) group_left 0.01 * sum by (job) (rate(nixl_router_requests_total[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of the requests to {{ $labels.job }} go without a prefill ({{ $labels.reason }})."
          description: The router's log names the engine and the cause.
      - alert: KvPeerFailing
        expr: |
          sum by (job, peer) (rate(vllm:nixl_peer_loads_total{result="failed"}[5m]))
            > 0.1 * sum by (job, peer) (rate(vllm:nixl_peer_loads_total[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 10% of the loads from {{ $labels.peer }} fail."
          description: Drain that engine, and run `nixl-connector doctor --peer` against it.
      - alert: KvPeerSlow
        expr: |
          (
            sum by (job, peer) (rate(vllm:nixl_peer_exposed_seconds_total[5m]))
              / sum by (job, peer) (rate(vllm:nixl_peer_loads_total{result="loaded"}[5m]))
          ) > 0.1 > on (job) group_left 3 * min by (job) (
            sum by (job, peer) (rate(vllm:nixl_peer_exposed_seconds_total[5m]))
              / (sum by (job, peer) (rate(vllm:nixl_peer_loads_total{result="loaded"}[5m])) > 0)
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests wait {{ $value | humanizeDuration }} for KV from {{ $labels.peer }}, far more than from others."
          description: Its link may have fallen back to TCP. Run `nixl-connector doctor --peer` against it.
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
