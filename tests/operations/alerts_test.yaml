# For `promtool test rules`. One sample a minute: each alert is quiet, fires, and clears.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      # Refusals and a client's own mistakes, all along, are no errors.
      - series: 'ray_serve_num_http_requests_total{job="s", application="seesay", status_code="200"}'
        values: 0+60x60
      - series: 'ray_serve_num_http_requests_total{job="s", application="seesay", status_code="422"}'
        values: 0+10x60
      - series: 'ray_serve_num_http_requests_total{job="s", application="seesay", status_code="503"}'
        values: 0+10x60
      - series: 'ray_serve_num_http_requests_total{job="s", application="seesay", status_code="500"}'
        values: 0x15 20+20x14 300x29
    alert_rule_test:
      - {alertname: SeesayErrors, eval_time: 15m}
      - {alertname: SeesayErrors, eval_time: 19m}  # a burst is not enough
      - alertname: SeesayErrors
        eval_time: 28m
        exp_alerts:
          - exp_labels: {job: s, severity: critical}
            exp_annotations: {summary: 20% of requests fail.}
      - {alertname: SeesayErrors, eval_time: 40m}

  - interval: 1m
    input_series:
      # Streams that fail halfway.
      - series: 'ray_seesay_requests_total{job="s", outcome="ok"}'
        values: 0+95x60
      - series: 'ray_seesay_requests_total{job="s", outcome="error"}'
        values: 0+5x15 75x44
    alert_rule_test:
      - alertname: SeesayErrors
        eval_time: 14m
        exp_alerts:
          - exp_labels: {job: s, severity: critical}
            exp_annotations: {summary: 5% of requests fail.}
      - {alertname: SeesayErrors, eval_time: 25m}

  - interval: 1m
    input_series:
      - series: 'ray_serve_num_http_requests_total{job="s", application="seesay", status_code="200"}'
        values: 0+80x60
      - series: 'ray_serve_num_http_requests_total{job="s", application="seesay", status_code="500"}'
        values: 0+10x60
      - series: 'ray_serve_num_http_requests_total{job="s", application="seesay", status_code="503"}'
        values: 0x15 10+10x19 200x24
    alert_rule_test:
      - {alertname: SeesayShedsLoad, eval_time: 15m}
      - {alertname: SeesayShedsLoad, eval_time: 24m}
      - alertname: SeesayShedsLoad
        eval_time: 33m
        exp_alerts:
          - exp_labels: {job: s, severity: warning}
            exp_annotations: {summary: 10% of requests are turned away.}
      - {alertname: SeesayShedsLoad, eval_time: 45m}

  - interval: 1m
    input_series:
      # For twenty minutes, one answer in ten takes between 5 and 10 s.
      - series: 'ray_seesay_request_latency_seconds_bucket{job="s", endpoint="answer", le="5.0"}'
        values: 0+100x15 1590+90x19 3400+100x24
      - series: 'ray_seesay_request_latency_seconds_bucket{job="s", endpoint="answer", le="10.0"}'
        values: 0+100x60
      - series: 'ray_seesay_request_latency_seconds_bucket{job="s", endpoint="answer", le="+Inf"}'
        values: 0+100x60
    alert_rule_test:
      - {alertname: SeesaySlow, eval_time: 15m}
      - alertname: SeesaySlow
        eval_time: 33m
        exp_alerts:
          - exp_labels: {job: s, endpoint: answer, severity: warning}
            exp_annotations: {summary: One answer request in twenty takes over 7.5s.}
      - {alertname: SeesaySlow, eval_time: 45m}

  - interval: 1m
    input_series:
      # One replica fails, then the other; they come back; the head goes, and another comes.
      - series: 'up{job="seesay/seesay-serve"}'
        values: 1x29 stale _x9 1x10
      - series: 'ray_seesay_num_requests_running{job="seesay/seesay-serve", replica="a"}'
        values: 0x4 stale _x14 0x9 stale _x9 0x10
      - series: 'ray_seesay_num_requests_running{job="seesay/seesay-serve", replica="b"}'
        values: 0x9 stale _x9 3x9 stale
      - series: 'up{job="seesay/seesay-train"}'
        values: 1x50
    alert_rule_test:
      - {alertname: SeesayNoReplica, eval_time: 9m}
      - alertname: SeesayNoReplica
        eval_time: 15m
        exp_alerts: &no-replica
          - exp_labels: {job: seesay/seesay-serve, severity: critical}
            exp_annotations: {summary: No replica is ready.}
      - {alertname: SeesayNoReplica, eval_time: 25m}
      - {alertname: SeesayNoReplica, eval_time: 38m, exp_alerts: *no-replica}
      - {alertname: SeesayNoReplica, eval_time: 45m}

  - interval: 1m
    input_series:
      # It stalls for half an hour, goes on, and ends.
      - series: 'seesay_train_last_step_timestamp_seconds{run="r"}'
        values: 0+60x10 600x29 2460+60x9 stale
    alert_rule_test:
      - {alertname: SeesayTrainingStalled, eval_time: 20m}
      - alertname: SeesayTrainingStalled
        eval_time: 30m
        exp_alerts:
          - exp_labels: {run: r, severity: warning}
            exp_annotations: {summary: r has taken no step for 20m 0s.}
      - {alertname: SeesayTrainingStalled, eval_time: 45m}
      - {alertname: SeesayTrainingStalled, eval_time: 90m}

  - interval: 1m
    input_series:
      - series: 'seesay_train_last_checkpoint_timestamp_seconds{run="r"}'
        values: 0x159 9600x20
    alert_rule_test:
      - {alertname: SeesayCheckpointStale, eval_time: 110m}
      - alertname: SeesayCheckpointStale
        eval_time: 150m
        exp_alerts:
          - exp_labels: {run: r, severity: warning}
            exp_annotations: {summary: r has saved no checkpoint for 2h 30m 0s.}
      - {alertname: SeesayCheckpointStale, eval_time: 165m}
