apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: nixl-connector} # Add the labels that your Prometheus asks for in its podMonitorSelector.
spec:
  selector:
    matchLabels: {app: nixl-connector}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      honorLabels: true # Some of the router's series have a `side` of their own.
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_role], targetLabel: side}
