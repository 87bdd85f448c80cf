# For `promtool test rules`. Every rule fires for the faulty instance, and none for the healthy or the idle one.
rule_files: [rules.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="streamkm", instance="faulty"}', values: 0x30}
      - {series: 'streamkm_records_total{instance="faulty"}', values: 0+6000x30}
      - {series: 'streamkm_alerts_total{instance="faulty"}', values: 0+600x30}
      - {series: 'streamkm_rejects_total{instance="faulty"}', values: 0+120x30}
      - {series: 'streamkm_alert_budget_ratio{instance="faulty"}', values: 0.005x30}
      - {series: 'streamkm_events_total{instance="faulty", type="drift"}', values: 0x20 1x9}
      - {series: 'streamkm_consumer_lag{instance="faulty", topic="t", partition="0"}', values: 50000x30}
      - {series: 'streamkm_last_snapshot_timestamp_seconds{instance="faulty"}', values: 0x30}
      - {series: 'streamkm_open_incidents{instance="faulty", kind="shift"}', values: 0x20 1x9}
      - {series: 'streamkm_open_incidents{instance="healthy", kind="shift"}', values: 1x10 0x19}
      - {series: 'streamkm_incidents_total{instance="healthy", kind="shift"}', values: 1x30}
      - {series: 'up{job="streamkm", instance="healthy"}', values: 1x30}
      - {series: 'streamkm_records_total{instance="healthy"}', values: 0+6000x30}
      - {series: 'streamkm_alerts_total{instance="healthy"}', values: 0+40x30}
      - {series: 'streamkm_rejects_total{instance="healthy"}', values: 0+1x30}
      - {series: 'streamkm_alert_budget_ratio{instance="healthy"}', values: 0.005x30}
      - {series: 'streamkm_events_total{instance="healthy", type="drift"}', values: 3x30}
      - {series: 'streamkm_events_total{instance="healthy", type="reseed"}', values: 0+1x30}
      - {series: 'streamkm_consumer_lag{instance="healthy", topic="t", partition="0"}', values: 200x30}
      - {series: 'streamkm_last_snapshot_timestamp_seconds{instance="healthy"}', values: 0+60x30}
      - {series: 'streamkm_records_total{instance="idle"}', values: 9x30}
      - {series: 'streamkm_alerts_total{instance="idle"}', values: 9x30}
      - {series: 'streamkm_alert_budget_ratio{instance="idle"}', values: 0.005x30}
      - {series: 'streamkm_last_snapshot_timestamp_seconds{instance="idle"}', values: 0x30}
      - {series: 'streamkm_source_up{instance="faulty"}', values: 0x30}
      - {series: 'streamkm_source_up{instance="healthy"}', values: 1x30}
      - {series: 'streamkm_last_record_timestamp_seconds{instance="faulty"}', values: 0x30}
      - {series: 'streamkm_last_record_timestamp_seconds{instance="healthy"}', values: 0+60x30}
      - {series: 'streamkm_undelivered_rows{instance="faulty", stream="alerts"}', values: 5x30}
      - {series: 'streamkm_undelivered_rows{instance="healthy", stream="alerts"}', values: 5x30}
      - {series: 'streamkm_sink_up{instance="faulty", stream="alerts"}', values: 0x30}
      - {series: 'streamkm_sink_up{instance="healthy", stream="alerts"}', values: 1x30}
      - {series: 'streamkm_refused_rows_total{instance="faulty", stream="alerts"}', values: 0+1x30}
      - {series: 'streamkm_refused_rows_total{instance="healthy", stream="alerts"}', values: 2x30}
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="StreamkmIncident", instance="faulty"}', value: 1}
          - {labels: '{alertname="StreamkmDrift", instance="faulty"}', value: 1}
          - {labels: '{alertname="StreamkmAlertStorm", instance="faulty"}', value: 1}
          - {labels: '{alertname="StreamkmLagging", instance="faulty"}', value: 1}
          - {labels: '{alertname="StreamkmStaleSnapshot", instance="faulty"}', value: 1}
          - {labels: '{alertname="StreamkmRejects", instance="faulty"}', value: 1}
          - {labels: '{alertname="StreamkmDown", instance="faulty"}', value: 1}
          - {labels: '{alertname="StreamkmSourceUnreachable", instance="faulty"}', value: 1}
          - {labels: '{alertname="StreamkmIdle", instance="faulty"}', value: 1}
          - {labels: '{alertname="StreamkmUndelivered", instance="faulty"}', value: 1}
          - {labels: '{alertname="StreamkmRefused", instance="faulty"}', value: 1}
  - name: A stretch of rejects pages as a silence does
    interval: 1m
    input_series:
      - {series: 'streamkm_open_incidents{kind="silence"}', values: 1x5}
      - {series: 'streamkm_open_incidents{kind="rejects"}', values: 1x5}
    promql_expr_test:
      - expr: count by (kind, severity) (ALERTS{alertname="StreamkmIncident", alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{kind="silence", severity="page"}', value: 1}
          - {labels: '{kind="rejects", severity="page"}', value: 1}
