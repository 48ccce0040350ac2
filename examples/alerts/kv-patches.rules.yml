# Prometheus alerts for a fleet that runs kv-patches. Add this file to `rule_files`.
# They cover every scraped vLLM server. To narrow them, add a matcher such as {job="pd"} to each metric.
groups:
  - name: kv-patches
    rules:
      # kv_patches_applied stands in for a package that is older than kv_patches_info.
      - alert: KvPatchesNodeUnpatched
        expr: >-
          group by (job, instance) (vllm:num_requests_running)
          unless on (job, instance) (kv_patches_info or kv_patches_applied)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} serves without kv-patches."
          action: Run `kv-patches status` there, with the service's own variables.

      # An hour leaves time for a roll-over.
      - alert: KvPatchesMixedVersions
        expr: >-
          count(count by (version) (kv_patches_info or on (job, instance) kv_patches_applied)) > 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "The fleet runs {{ $value }} versions of kv-patches."
          action: Query kv_patches_info to see which server has which.

      - alert: KvPatchesTransfersOverdue
        expr: increase(kv_patches_overdue_transfers_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "KV transfers on {{ $labels.instance }} are overdue."
          action: Search its log for "is overdue", which names each request, its peer and the late ranks.

      # A hand-off that nobody reads is kept for up to 8 minutes by default, so a save gets longer than a load.
      - alert: KvPatchesTransferStuck
        expr: >-
          kv_patches_oldest_hold_seconds{kind="load"} > 120
          or kv_patches_oldest_hold_seconds > 600
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "A KV {{ $labels.kind }} on {{ $labels.instance }} does not end, and holds its blocks."
          action: Search its log for "is overdue", and look at the peer that the line names.

      - alert: KvPatchesLoadsFailed
        expr: increase(kv_patches_failed_loads_total[5m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "KV loads failed on {{ $labels.instance }}."
          action: Run `kv-patches explain` on its log.

      # One burst, as when a prefill server restarts, leaves the window before this fires.
      - alert: KvPatchesLoadsKeepFailing
        expr: increase(kv_patches_failed_loads_total[5m]) > 0
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: "KV loads on {{ $labels.instance }} have been failing for 15 minutes."
          action: Run `kv-patches explain` on its log, and `kv-patches probe` on it and each prefill server.
