# For `promtool test rules`.
rule_files: [../../examples/alerts/kv-patches.rules.yml]
tests:
  - name: a sound fleet raises nothing
    interval: 1m
    input_series:
      - {series: 'vllm:num_requests_running{job="p",instance="a",engine="0"}', values: 1x90}
      - {series: 'vllm:num_requests_running{job="d",instance="b",engine="0"}', values: 1x90}
      - {series: 'kv_patches_info{job="p",instance="a",version="0.1.0+g1"}', values: 1x90}
      - {series: 'kv_patches_info{job="d",instance="b",version="0.1.0+g1"}', values: 1x90}
      - {series: 'kv_patches_applied{job="d",instance="b",patch="x"}', values: 1x90}
      - {series: 'kv_patches_oldest_hold_seconds{job="d",instance="b",kind="load"}', values: 2x90}
      - {series: 'kv_patches_oldest_hold_seconds{job="p",instance="a",kind="save"}', values: 480x90}
      # Old trouble, and then a restart.
      - {series: 'kv_patches_failed_loads_total{job="d",instance="b"}', values: 7x87 0x3}
      - {series: 'kv_patches_overdue_transfers_total{job="d",instance="b"}', values: 7x87 0x3}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 90m, exp_samples: []}

  - name: one unpatched node among patched ones
    interval: 1m
    input_series:
      - {series: 'vllm:num_requests_running{job="d",instance="a",engine="0"}', values: 1x10}
      - {series: 'kv_patches_info{job="d",instance="a",version="1"}', values: 1x10}
      - {series: 'vllm:num_requests_running{job="d",instance="old",engine="0"}', values: 1x10}
      - {series: 'kv_patches_applied{job="d",instance="old",patch="x"}', values: 0x10}
      - {series: 'vllm:num_requests_running{job="d",instance="b",engine="0"}', values: 0x10}
      - {series: 'vllm:num_requests_running{job="d",instance="b",engine="1"}', values: 0x10}
    alert_rule_test:
      - {alertname: KvPatchesNodeUnpatched, eval_time: 4m, exp_alerts: []}
      - alertname: KvPatchesNodeUnpatched
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: d, instance: b, severity: warning}
            exp_annotations:
              summary: b serves without kv-patches.
              action: Run `kv-patches status` there, with the service's own variables.

  - name: versions that stay mixed, one of them too old to have kv_patches_info
    interval: 1m
    input_series:
      - {series: 'kv_patches_info{job="p",instance="a",version="1"}', values: 1x70}
      - {series: 'kv_patches_info{job="d",instance="b",version="2"}', values: 1x70}
      - {series: 'kv_patches_applied{job="d",instance="c",patch="x"}', values: 1x70}
      - {series: 'kv_patches_applied{job="d",instance="c",patch="y"}', values: 1x70}
    alert_rule_test:
      - {alertname: KvPatchesMixedVersions, eval_time: 50m, exp_alerts: []}
      - alertname: KvPatchesMixedVersions
        eval_time: 61m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The fleet runs 3 versions of kv-patches.
              action: Query kv_patches_info to see which server has which.

  - name: a load behind a frozen peer warns, and then pages
    interval: 1m
    input_series:
      - {series: 'kv_patches_overdue_transfers_total{instance="b"}', values: 0 8x20}
      - {series: 'kv_patches_oldest_hold_seconds{instance="b",kind="load"}', values: 0+60x20}
      - {series: 'kv_patches_oldest_hold_seconds{instance="a",kind="save"}', values: 0+60x20}
    promql_expr_test:
      - expr: &firing count by (alertname, instance, severity) (ALERTS{alertstate="firing"})
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="KvPatchesTransfersOverdue",instance="b",severity="warning"}', value: 1}
      - expr: *firing
        eval_time: 4m
        exp_samples:
          - {labels: '{alertname="KvPatchesTransfersOverdue",instance="b",severity="warning"}', value: 1}
          - {labels: '{alertname="KvPatchesTransferStuck",instance="b",severity="critical"}', value: 1}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KvPatchesTransferStuck",instance="a",severity="critical"}', value: 1}
          - {labels: '{alertname="KvPatchesTransferStuck",instance="b",severity="critical"}', value: 1}

  - name: a burst of failed loads warns, and only a run of them pages, where vLLM counts no requests
    interval: 1m
    input_series:
      - {series: 'kv_patches_failed_loads_total{instance="burst"}', values: 0 40x20}
      - {series: 'kv_patches_failed_loads_total{instance="run"}', values: 0+1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="KvPatchesLoadsFailed",instance="burst",severity="warning"}', value: 1}
          - {labels: '{alertname="KvPatchesLoadsFailed",instance="run",severity="warning"}', value: 1}
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="KvPatchesLoadsFailed",instance="run",severity="warning"}', value: 1}
          - {labels: '{alertname="KvPatchesLoadsKeepFailing",instance="run",severity="critical"}', value: 1}

  - name: failed loads go by their share of the requests
    interval: 1m
    input_series:
      - {series: 'vllm:request_success_total{job="j",instance="rare",finished_reason="stop"}', values: 0+6000x30}
      - {series: 'kv_patches_failed_loads_total{job="j",instance="rare"}', values: 0+0.25x30}
      - {series: 'vllm:request_success_total{job="j",instance="some",finished_reason="stop"}', values: 0+3000x30}
      - {series: 'vllm:request_success_total{job="j",instance="some",finished_reason="length"}', values: 0+3000x30}
      - {series: 'kv_patches_failed_loads_total{job="j",instance="some"}', values: 0+180x30}
      - {series: 'vllm:request_success_total{job="j",instance="many",finished_reason="stop"}', values: 0+60x30}
      - {series: 'kv_patches_failed_loads_total{job="j",instance="many"}', values: 0+6x30}
      - {series: 'vllm:request_success_total{job="j",instance="idle",finished_reason="stop"}', values: 5x30}
      - {series: 'kv_patches_failed_loads_total{job="j",instance="idle"}', values: 0+6x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="KvPatchesLoadsFailed",instance="some",severity="warning"}', value: 1}
          - {labels: '{alertname="KvPatchesLoadsFailed",instance="many",severity="warning"}', value: 1}
          - {labels: '{alertname="KvPatchesLoadsKeepFailing",instance="many",severity="critical"}', value: 1}
          - {labels: '{alertname="KvPatchesLoadsFailed",instance="idle",severity="warning"}', value: 1}
          - {labels: '{alertname="KvPatchesLoadsKeepFailing",instance="idle",severity="critical"}', value: 1}

  - name: so do refused hand-offs
    interval: 1m
    input_series:
      - {series: 'vllm:request_success_total{job="j",instance="rare",finished_reason="stop"}', values: 0+6000x30}
      - {series: 'kv_patches_unusable_pulls_total{job="j",instance="rare"}', values: 0+60x30}
      - {series: 'vllm:request_success_total{job="j",instance="some",finished_reason="stop"}', values: 0+6000x30}
      - {series: 'kv_patches_unusable_pulls_total{job="j",instance="some"}', values: 0+600x30}
      - {series: 'vllm:request_success_total{job="j",instance="all",finished_reason="stop"}', values: 0+6000x30}
      - {series: 'kv_patches_unusable_pulls_total{job="j",instance="all"}', values: 0+6000x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 5m
        exp_samples: []
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="KvPatchesHandOffsRefused",instance="some",severity="warning"}', value: 1}
          - {labels: '{alertname="KvPatchesHandOffsRefused",instance="all",severity="warning"}', value: 1}
          - {labels: '{alertname="KvPatchesDisaggregationOff",instance="all",severity="critical"}', value: 1}

  - name: one corrupt load warns, and a share of them pages
    interval: 1m
    input_series:
      - {series: 'kv_patches_checked_loads_total{job="j",instance="sound"}', values: 0+600x30}
      - {series: 'kv_patches_corrupt_loads_total{job="j",instance="sound"}', values: 0x30}
      - {series: 'kv_patches_checked_loads_total{job="j",instance="once"}', values: 0+600x30}
      - {series: 'kv_patches_corrupt_loads_total{job="j",instance="once"}', values: 0 1x30}
      - {series: 'kv_patches_checked_loads_total{job="j",instance="often"}', values: 0+600x30}
      - {series: 'kv_patches_corrupt_loads_total{job="j",instance="often"}', values: 0+12x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="KvPatchesLoadCorrupt",instance="once",severity="warning"}', value: 1}
          - {labels: '{alertname="KvPatchesLoadCorrupt",instance="often",severity="warning"}', value: 1}
          - {labels: '{alertname="KvPatchesLoadsOftenCorrupt",instance="often",severity="critical"}', value: 1}

  - name: a long queue that moves raises nothing, at any time
    interval: 1m
    input_series:
      # A burst of hand-offs waits for a decode server, and drains in 20 minutes.
      - {series: 'vllm:request_success_total{job="j",instance="p",finished_reason="stop"}', values: 0 404x40}
      - {series: 'kv_patches_overdue_transfers_total{job="j",instance="p"}', values: 0 404x40}
      - {series: 'kv_patches_overdue_ends_total{job="j",instance="p",kind="save"}', values: 0 4+20x20 404x19}
      - {series: 'kv_patches_oldest_hold_seconds{job="j",instance="p",kind="save"}', values: 0+60x20 0x19}
      # Mooncake's loads wait 5 minutes each for a prefill server.
      - {series: 'vllm:request_success_total{job="j",instance="d",finished_reason="stop"}', values: 0x4 60+60x35}
      - {series: 'kv_patches_overdue_transfers_total{job="j",instance="d"}', values: 0+60x40}
      - {series: 'kv_patches_overdue_ends_total{job="j",instance="d",kind="load"}', values: 0 0+6x39}
      - {series: 'kv_patches_oldest_hold_seconds{job="j",instance="d",kind="load"}', values: 0+60x5 300x34}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[40m])', eval_time: 40m, exp_samples: []}

  - name: a queue hides a stuck transfer of its own kind for an hour, and none of another kind
    interval: 1m
    input_series:
      - {series: 'kv_patches_overdue_ends_total{job="j",instance="same",kind="load"}', values: 0+6x70}
      - {series: 'kv_patches_oldest_hold_seconds{job="j",instance="same",kind="load"}', values: 0+60x70}
      - {series: 'kv_patches_overdue_ends_total{job="j",instance="other",kind="save"}', values: 0+6x70}
      - {series: 'kv_patches_oldest_hold_seconds{job="j",instance="other",kind="load"}', values: 0+60x70}
    promql_expr_test:
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="KvPatchesTransferStuck",instance="other",severity="critical"}', value: 1}
      - expr: *firing
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="KvPatchesTransferStuck",instance="other",severity="critical"}', value: 1}
          - {labels: '{alertname="KvPatchesTransferStuck",instance="same",severity="critical"}', value: 1}

  - name: one unread hand-off among many requests raises nothing
    interval: 1m
    input_series:
      - {series: 'vllm:request_success_total{job="j",instance="p",finished_reason="stop"}', values: 0+6000x10}
      - {series: 'kv_patches_overdue_transfers_total{job="j",instance="p"}', values: 0 1x10}
      - {series: 'kv_patches_oldest_hold_seconds{job="j",instance="p",kind="save"}', values: 0+60x8 0x1}
    promql_expr_test:
      - expr: *firing
        eval_time: 4m
        exp_samples: []
