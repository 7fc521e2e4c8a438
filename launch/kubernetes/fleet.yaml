# Prefill and decode pools behind vllm-router, which finds their pods by label. In a namespace of its own:
#
#   kubectl create secret generic nixl-connector --from-env-file=<(echo "NIXL_CONNECTOR_SECRET=$(openssl rand -hex 32)")
#   sed 's|image: vllm-nixl-connector|image: REGISTRY/vllm-nixl-connector|' fleet.yaml | kubectl apply -f -
#   kubectl port-forward service/router 8000
#
# docs/support.md says how far this has been tested.
apiVersion: v1
kind: ConfigMap
metadata: {name: nixl-connector}
data:
  MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
  # "true" lets each engine load prefixes that another has cached. Pods read it when they start.
  SHARE_PREFIXES: "false"
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: prefill}
spec:
  replicas: 1
  selector:
    matchLabels: {app: nixl-connector, role: prefill}
  template:
    metadata:
      labels: {app: nixl-connector, role: prefill, component: engine}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # A Service named vllm would set VLLM_PORT, which vLLM reads.
      containers:
        - name: vllm
          image: vllm-nixl-connector
          command: [vllm, serve, $(MODEL), --port, "8000", --kv-transfer-config]
          args:
            - >-
              {"kv_connector":"NixlConnector","kv_connector_module_path":"nixl_connector","kv_role":"kv_producer",
              "kv_connector_extra_config":{"share_prefixes":"$(SHARE_PREFIXES)","prefix_peers":["engines:5600"]}}
          envFrom:
            - configMapRef: {name: nixl-connector}
            - secretRef: {name: nixl-connector}
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: http, containerPort: 8000}
            - {name: side-channel, containerPort: 5600}
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, failureThreshold: 720}
          readinessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 10}
          securityContext:
            capabilities: {add: [IPC_LOCK]} # RDMA pins memory.
          resources:
            limits:
              nvidia.com/gpu: 1
              # Add your cluster's RDMA resource, such as `rdma/ib: 1`, or KV travels over TCP.
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: decode}
spec:
  replicas: 1
  selector:
    matchLabels: {app: nixl-connector, role: decode}
  template:
    metadata:
      labels: {app: nixl-connector, role: decode, component: engine}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # A Service named vllm would set VLLM_PORT, which vLLM reads.
      containers:
        - name: vllm
          image: vllm-nixl-connector
          command: [vllm, serve, $(MODEL), --port, "8000", --kv-transfer-config]
          args:
            - >-
              {"kv_connector":"NixlConnector","kv_connector_module_path":"nixl_connector","kv_role":"kv_consumer",
              "kv_connector_extra_config":{"share_prefixes":"$(SHARE_PREFIXES)","prefix_peers":["engines:5600"]}}
          envFrom:
            - configMapRef: {name: nixl-connector}
            - secretRef: {name: nixl-connector}
          env:
            - name: VLLM_NIXL_SIDE_CHANNEL_HOST
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: http, containerPort: 8000}
            - {name: side-channel, containerPort: 5600}
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, failureThreshold: 720}
          readinessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 10}
          securityContext:
            capabilities: {add: [IPC_LOCK]} # RDMA pins memory.
          resources:
            limits:
              nvidia.com/gpu: 1
              # Add your cluster's RDMA resource, such as `rdma/ib: 1`, or KV travels over TCP.
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
---
# Headless, so that its name resolves to every engine's pod. The engines have it in prefix_peers.
apiVersion: v1
kind: Service
metadata: {name: engines}
spec:
  clusterIP: None
  selector: {app: nixl-connector, component: engine}
  ports: [{name: side-channel, port: 5600}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: router}
spec:
  replicas: 1
  selector:
    matchLabels: {app: nixl-connector, role: router}
  template:
    metadata:
      labels: {app: nixl-connector, role: router}
    spec:
      serviceAccountName: router
      containers:
        - name: router
          image: vllm-nixl-connector
          command: [vllm-router, --vllm-pd-disaggregation, --host, 0.0.0.0, --port, "8000"]
          args: [
            --service-discovery, --service-discovery-namespace, $(NAMESPACE), --service-discovery-port, "8000",
            --prefill-selector, app=nixl-connector, role=prefill,
            --decode-selector, app=nixl-connector, role=decode,
          ]
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports: [{name: http, containerPort: 8000}]
          readinessProbe: {httpGet: {path: /health, port: http}}
---
apiVersion: v1
kind: Service
metadata: {name: router}
spec:
  selector: {app: nixl-connector, role: router}
  ports: [{port: 8000, targetPort: http}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: router}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: watch-pods}
rules: [{apiGroups: [""], resources: [pods], verbs: [get, list, watch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: router}
subjects: [{kind: ServiceAccount, name: router}]
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: watch-pods}
