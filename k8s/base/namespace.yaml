apiVersion: v1
kind: Namespace
metadata:
  name: seesay
  labels:
    pod-security.kubernetes.io/enforce: restricted
