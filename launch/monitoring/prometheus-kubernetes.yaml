# Scrapes the pods of launch/kubernetes/, from a Prometheus in the cluster that may list and watch pods.
# The alerts and the dashboard need one job for each fleet, and the `side` of each target.
global: {scrape_interval: 15s, evaluation_interval: 15s}
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: nixl-connector
    honor_labels: true # Some of the router's series have a `side` of their own.
    kubernetes_sd_configs:
      - role: pod
        selectors: [{role: pod, label: app=nixl-connector}]
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: http, action: keep}
      # Pods that are not ready stay, or an engine that crashes again and again would go unseen.
      - {source_labels: [__meta_kubernetes_pod_phase], regex: Failed|Succeeded, action: drop}
      - {source_labels: [__meta_kubernetes_pod_label_role], target_label: side}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
      - {source_labels: [__meta_kubernetes_namespace], target_label: job, replacement: $1/nixl-connector}
