# Gives the engines an RDMA adapter. Without one, KV travels over TCP. This has not run on RDMA.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: prefill|decode}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: each-target}
      spec:
        template:
          # Where the adapter comes with a network of its own, as with SR-IOV and Multus, name that too:
          # metadata: {annotations: {k8s.v1.cni.cncf.io/networks: NETWORK}}
          spec:
            containers:
              - name: vllm
                securityContext:
                  # RDMA locks the memory that it registers. Pod Security's baseline forbids this.
                  capabilities: {add: [IPC_LOCK]}
                resources:
                  limits: {rdma/ib: 1} # `kubectl describe nodes` shows your cluster's name for it.
  - patch: |
      apiVersion: v1
      kind: ConfigMap
      metadata: {name: nixl-connector}
      data:
        MIN_BANDWIDTH_GBPS: "50" # Choose a rate between what TCP and RDMA reach on your network.
