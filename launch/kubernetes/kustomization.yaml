# Edit this file, then:  kubectl apply --kustomize launch/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: nixl-connector
resources: [fleet.yaml]
images:
  - {name: vllm-nixl-connector, newName: REGISTRY/vllm-nixl-connector, newTag: "1"}
replicas: # With one engine on a side, that side is down whenever its pod is replaced.
  - {name: prefill, count: 2}
  - {name: decode, count: 2}
components: [
  # rdma,
  # prometheus-operator,
]
