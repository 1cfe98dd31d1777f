# Ray's dashboard runs any command that it is sent, and KubeRay binds it to every interface.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: seesay
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    # Anyone: the HTTP API, which wants the API key.
    - ports: [{port: 8000}]
    # This namespace, which holds Ray's pods and the job's submitter: Ray and NCCL use any port.
    - from: [{podSelector: {}}]
    # The KubeRay operator: the dashboard.
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports: [{port: 8265}]
    # Prometheus: the metrics.
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/name: prometheus}
      ports: [{port: 8080}, {port: 9400}]
