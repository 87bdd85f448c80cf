groups:
  - name: streamkm
    rules:
      - alert: StreamkmIncident
        # An incident that opens and closes between two scrapes appears only in the counter. Cases do not page.
        expr: streamkm_open_incidents{case=""} > 0 or increase(streamkm_incidents_total{case=""}[2m]) > 0
        labels: {severity: page}
        annotations:
          summary: An incident of kind {{ $labels.kind }} has opened. See the incident rows or `streamkm inspect` for details.
      - alert: StreamkmDrift
        expr: increase(streamkm_events_total{type="drift"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The input distribution has drifted. The drift event lists the affected clusters and features.
      - alert: StreamkmAlertStorm
        expr: rate(streamkm_alerts_total[5m]) / rate(streamkm_records_total[5m]) > 5 * streamkm_alert_budget_ratio
        for: 5m
        labels: {severity: page}
        annotations:
          summary: The alert rate is over five times `--alert-rate`. See the largest alert groups in `streamkm inspect`.
      - alert: StreamkmLagging
        expr: sum without (topic, partition) (streamkm_consumer_lag) > 1000 + 60 * rate(streamkm_records_total[5m])
        for: 10m
        labels: {severity: page}
        annotations:
          summary: Consumer lag exceeds one minute of throughput.
      - alert: StreamkmStaleSnapshot
        expr: time() - streamkm_last_snapshot_timestamp_seconds > 600 and increase(streamkm_records_total[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Records are being processed, but the latest snapshot is over 10 minutes old.
      - alert: StreamkmRejects
        expr: rate(streamkm_rejects_total[5m]) > 0.01 * rate(streamkm_records_total[5m])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of records are rejected. The `--rejects` rows give the reasons.
      - alert: StreamkmDown
        expr: up{job="streamkm"} == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: The metrics endpoint is unreachable. If the process has exited, the last line of its log gives the cause.
      - alert: StreamkmSourceUnreachable
        expr: streamkm_source_up == 0 or time() - streamkm_last_turn_timestamp_seconds > 60
        for: 1m
        labels: {severity: page}
        annotations:
          summary: The source is unreachable, or a broker call is blocking the pipeline. See the log for the cause.
      - alert: StreamkmIdle
        expr: time() - streamkm_last_record_timestamp_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: No record has been received for 15 minutes.
      - alert: StreamkmUndelivered
        expr: streamkm_undelivered_rows > 0 and streamkm_sink_up == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: Delivery of {{ $labels.stream }} is failing. The rows are retained for retry. See the log for the cause.
      - alert: StreamkmRefused
        expr: increase(streamkm_refused_rows_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The webhook has refused some {{ $labels.stream }}. The log gives the path of the file that stores them.
