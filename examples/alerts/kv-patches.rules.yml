# Prometheus alerts for a fleet that runs kv-patches. Add this file to `rule_files`.
# They cover every scraped vLLM server. To narrow them, add a matcher such as {job="pd"} to each metric.
groups:
  - name: kv-patches
    rules:
      # The alerts below compare a count with a share of this. They say "unless it is under the share",
      # so that on a server with --disable-log-stats, which lacks this, any count fires them.
      - record: instance:kv_patches_requests:rate5m
        expr: sum by (job, instance) (rate(vllm:request_success_total[5m]))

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

      # Transfers also pass 30 s in a healthy long queue, but there they keep ending.
      - alert: KvPatchesTransfersOverdue
        expr: >-
          (
            rate(kv_patches_overdue_transfers_total[5m]) > 0
            unless on (job, instance)
            rate(kv_patches_overdue_transfers_total[5m]) < on (job, instance) 0.01 * instance:kv_patches_requests:rate5m
          ) and on (job, instance) (
            kv_patches_oldest_hold_seconds > 30
            unless on (job, instance, kind) increase(kv_patches_overdue_ends_total[2m]) > 0
          )
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "KV transfers on {{ $labels.instance }} are overdue, and none of them ends."
          action: Search its log for "is overdue", which names each request, its peer and the late ranks.

      # A hand-off that nobody reads is kept for up to 8 minutes by default, so a save gets longer than a load.
      # A queue that moves can hide one stuck transfer, but only for an hour.
      - alert: KvPatchesTransferStuck
        expr: >-
          (kv_patches_oldest_hold_seconds{kind="load"} > 120 or kv_patches_oldest_hold_seconds > 600)
          unless on (job, instance, kind) increase(kv_patches_overdue_ends_total[2m]) > 0
          or kv_patches_oldest_hold_seconds > 3600
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "A KV {{ $labels.kind }} on {{ $labels.instance }} does not end, and holds its blocks."
          action: Search its log for "is overdue", and look at the peer that the line names.

      - alert: KvPatchesLoadsFailed
        expr: >-
          rate(kv_patches_failed_loads_total[5m]) > 0
          unless on (job, instance)
          rate(kv_patches_failed_loads_total[5m]) < on (job, instance) 0.01 * instance:kv_patches_requests:rate5m
        labels:
          severity: warning
        annotations:
          summary: "KV loads failed for 1% or more of the requests on {{ $labels.instance }}."
          action: Find the peer in kv_patches_peer_loads_total, and run `kv-patches explain` on this server's log.

      # One burst, as when a prefill server restarts, leaves the window before this fires.
      - alert: KvPatchesLoadsKeepFailing
        expr: >-
          rate(kv_patches_failed_loads_total[5m]) > 0
          unless on (job, instance)
          rate(kv_patches_failed_loads_total[5m]) < on (job, instance) 0.05 * instance:kv_patches_requests:rate5m
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: "KV loads have failed for 5% or more of the requests on {{ $labels.instance }} for 15 minutes."
          action: Find the peer in kv_patches_peer_loads_total, and run `kv-patches probe` on that pair.

      - alert: KvPatchesHandOffsRefused
        expr: >-
          rate(kv_patches_unusable_pulls_total[5m]) > 0
          unless on (job, instance)
          rate(kv_patches_unusable_pulls_total[5m]) < on (job, instance) 0.05 * instance:kv_patches_requests:rate5m
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} refuses the hand-offs of 5% or more of its requests, and computes their prompts."
          action: Search its log for "refused the hand-off", which says why.

      - alert: KvPatchesDisaggregationOff
        expr: >-
          rate(kv_patches_unusable_pulls_total[5m]) > 0
          unless on (job, instance)
          rate(kv_patches_unusable_pulls_total[5m]) < on (job, instance) 0.5 * instance:kv_patches_requests:rate5m
        for: 15m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} refuses the hand-offs of half of its requests or more."
          action: Search its log for "refused the hand-off", which says why.

      # Under `kv_checksum: report` each one may be a wrong answer, so no share is too small.
      - alert: KvPatchesLoadCorrupt
        expr: increase(kv_patches_corrupt_loads_total[1h]) > 0
        labels:
          severity: warning
        annotations:
          summary: "A KV load on {{ $labels.instance }} was not what the prefill server handed off."
          action: Search its log for "KV checksum mismatch", which names each request, its peer and the ranks.

      - alert: KvPatchesLoadsOftenCorrupt
        expr: rate(kv_patches_corrupt_loads_total[5m]) > 0.01 * rate(kv_patches_checked_loads_total[5m])
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "Over 1% of the checked KV loads on {{ $labels.instance }} have been corrupt for 10 minutes."
          action: Search its log for "KV checksum mismatch", which names each request, its peer and the ranks.
