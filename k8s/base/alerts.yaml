# `seesay serve` and `seesay train` hand these rules to a plain Prometheus too.
# docs/operations.md says what to do about each.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: seesay
spec:
  groups:
    # Statuses are counted by Serve's proxies, which also see what no replica lived to count.
    - name: seesay-serve
      rules:
        - alert: SeesayErrors
          # Only a replica knows of a stream that fails after its status 200.
          expr: |
            sum by (namespace, job) (rate(ray_serve_num_http_requests_total{application="seesay", status_code=~"5..", status_code!="503"}[5m]))
            / sum by (namespace, job) (rate(ray_serve_num_http_requests_total{application="seesay"}[5m]))
            > 0.02
            or
            sum by (namespace, job) (rate(ray_seesay_requests_total{outcome="error"}[5m]))
            / sum by (namespace, job) (rate(ray_seesay_requests_total[5m]))
            > 0.02
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "{{ $value | humanizePercentage }} of requests fail."
        - alert: SeesayShedsLoad
          expr: |
            sum by (namespace, job) (rate(ray_serve_num_http_requests_total{application="seesay", status_code="503"}[5m]))
            / sum by (namespace, job) (rate(ray_serve_num_http_requests_total{application="seesay"}[5m]))
            > 0.02
          for: 10m  # the autoscaler has its chance first
          labels: {severity: warning}
          annotations:
            summary: "{{ $value | humanizePercentage }} of requests are turned away."
        - alert: SeesaySlow
          expr: |
            histogram_quantile(0.95, sum by (namespace, job, endpoint, le) (rate(ray_seesay_request_latency_seconds_bucket[5m])))
            > 5
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "One {{ $labels.endpoint }} request in twenty takes over {{ $value | humanizeDuration }}."
        - alert: SeesayNoReplica
          # Each replica reports this gauge once it has warmed up. The hour covers pods that are gone.
          expr: |
            group by (namespace, job) (last_over_time(up{job=~"seesay|.+/seesay-serve"}[1h]))
            unless group by (namespace, job) (ray_seesay_num_requests_running)
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: No replica is ready.
    - name: seesay-train
      rules:
        - alert: SeesayTrainingStalled
          expr: time() - seesay_train_last_step_timestamp_seconds > 15 * 60
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.run }} has taken no step for {{ $value | humanizeDuration }}."
        - alert: SeesayCheckpointStale
          expr: time() - seesay_train_last_checkpoint_timestamp_seconds > 2 * 3600
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.run }} has saved no checkpoint for {{ $value | humanizeDuration }}."
