apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: seesay-serve
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: serve}
  podMetricsEndpoints:
    - port: metrics  # Ray's, on every node
      interval: 15s
      authorization:
        credentials: {name: seesay, key: auth_token}
      relabelings:
        # The operator puts the port's name in this label, which would displace seesay's own.
        - {action: labeldrop, regex: endpoint}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: seesay-train
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: train}
  podMetricsEndpoints:
    - port: training  # that of `seesay train`, which wants no token
      interval: 15s
