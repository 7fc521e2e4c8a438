# Prefill and decode pools behind `nixl-connector route`, for a namespace of their own.
# docs/kubernetes.md says how to apply this, and docs/support.md how far it has been tested.
apiVersion: v1
kind: ConfigMap
metadata: {name: nixl-connector}
data: # Pods read these when they start.
  MODEL: HuggingFaceTB/SmolLM2-135M-Instruct
  # "true" lets each engine load prefixes that another has cached.
  SHARE_PREFIXES: "false"
  # An engine warns of a link that measures less.
  MIN_BANDWIDTH_GBPS: "0"
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: prefill}
spec:
  replicas: 2
  # An old pod ends before its successor starts, so an update needs no spare GPU.
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  progressDeadlineSeconds: 4200 # One pod's end and one's start.
  selector:
    matchLabels: {app: nixl-connector, role: prefill}
  template:
    metadata:
      labels: {app: nixl-connector, role: prefill, component: engine}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # A Service named vllm would set VLLM_PORT, which vLLM reads.
      terminationGracePeriodSeconds: 360 # The sleep, then --shutdown-timeout, then time to exit.
      containers:
        - name: vllm
          image: vllm-nixl-connector
          command: [vllm, serve, $(MODEL), --port, "8000", --shutdown-timeout, "300"]
          args:
            - --kv-transfer-config
            - >-
              {"kv_connector":"NixlConnector","kv_connector_module_path":"nixl_connector","kv_role":"kv_producer",
              "kv_load_failure_policy":"recompute",
              "kv_connector_extra_config":{"min_bandwidth_gbps":"$(MIN_BANDWIDTH_GBPS)",
              "share_prefixes":"$(SHARE_PREFIXES)","prefix_peers":["engines:5600"]}}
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
          # Cluster DNS may give the routers this pod's address for 30 s more.
          lifecycle: {preStop: {exec: {command: [sleep, "35"]}}}
          securityContext: {allowPrivilegeEscalation: false}
          resources:
            requests: {cpu: 4, memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: decode}
spec:
  replicas: 2
  # An old pod ends before its successor starts, so an update needs no spare GPU.
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  progressDeadlineSeconds: 4200 # One pod's end and one's start.
  selector:
    matchLabels: {app: nixl-connector, role: decode}
  template:
    metadata:
      labels: {app: nixl-connector, role: decode, component: engine}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # A Service named vllm would set VLLM_PORT, which vLLM reads.
      terminationGracePeriodSeconds: 360 # The sleep, then --shutdown-timeout, then time to exit.
      containers:
        - name: vllm
          image: vllm-nixl-connector
          command: [vllm, serve, $(MODEL), --port, "8000", --shutdown-timeout, "300"]
          args:
            - --kv-transfer-config
            - >-
              {"kv_connector":"NixlConnector","kv_connector_module_path":"nixl_connector","kv_role":"kv_consumer",
              "kv_load_failure_policy":"recompute",
              "kv_connector_extra_config":{"min_bandwidth_gbps":"$(MIN_BANDWIDTH_GBPS)",
              "share_prefixes":"$(SHARE_PREFIXES)","prefix_peers":["engines:5600"]}}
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
          # Cluster DNS may give the routers this pod's address for 30 s more.
          lifecycle: {preStop: {exec: {command: [sleep, "35"]}}}
          securityContext: {allowPrivilegeEscalation: false}
          resources:
            requests: {cpu: 4, memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: router}
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  progressDeadlineSeconds: 4200 # A router is ready only once a decode engine is.
  selector:
    matchLabels: {app: nixl-connector, role: router}
  template:
    metadata:
      labels: {app: nixl-connector, role: router}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 320 # The sleep, then --shutdown-timeout, then time to exit.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: nixl-connector, role: router}
      containers:
        - name: router
          image: vllm-nixl-connector
          command: [nixl-connector, route, --host, 0.0.0.0, --port, "8000", --shutdown-timeout, "300"]
          # While a side has no ready pod, its bare name could resolve to a host outside the cluster.
          args: [--prefill, "dns+prefill.$(NAMESPACE).svc:8000", --decode, "dns+decode.$(NAMESPACE).svc:8000"]
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: void} # The image asks for all of the node's GPUs.
          ports: [{name: http, containerPort: 8000}]
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, timeoutSeconds: 5}
          # /health fails while no decode engine is up, which a restart of the router would not mend.
          livenessProbe: {httpGet: {path: /metrics, port: http}, initialDelaySeconds: 10, timeoutSeconds: 10}
          # Nodes take a moment to stop sending new connections here.
          lifecycle: {preStop: {exec: {command: [sleep, "10"]}}}
          securityContext: {allowPrivilegeEscalation: false}
          resources:
            requests: {cpu: 1, memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata: {name: router}
spec:
  selector: {app: nixl-connector, role: router}
  ports: [{port: 8000, targetPort: http}]
---
# The name of a headless Service resolves to its ready pods. The routers follow these two.
apiVersion: v1
kind: Service
metadata: {name: prefill}
spec:
  clusterIP: None
  selector: {app: nixl-connector, role: prefill}
  ports: [{name: http, port: 8000}]
---
apiVersion: v1
kind: Service
metadata: {name: decode}
spec:
  clusterIP: None
  selector: {app: nixl-connector, role: decode}
  ports: [{name: http, port: 8000}]
---
# The engines have this one in prefix_peers.
apiVersion: v1
kind: Service
metadata: {name: engines}
spec:
  clusterIP: None
  selector: {app: nixl-connector, component: engine}
  ports: [{name: side-channel, port: 5600}]
---
# Whoever reaches a worker's UCX port can read and write its memory. This does not fence an RDMA network.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: engines}
spec:
  podSelector:
    matchLabels: {app: nixl-connector, component: engine}
  policyTypes: [Ingress]
  ingress:
    - from: # On every port, as UCX picks its own.
        - podSelector:
            matchLabels: {app: nixl-connector, component: engine}
    - ports: [{port: 8000}]
      from:
        - podSelector:
            matchLabels: {app: nixl-connector, role: router}
        - namespaceSelector: # Change these two to match your Prometheus.
            matchLabels: {kubernetes.io/metadata.name: monitoring}
          podSelector:
            matchLabels: {app.kubernetes.io/name: prometheus}
---
# Draining nodes takes one pod of each kind at a time.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: prefill}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: nixl-connector, role: prefill}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: decode}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: nixl-connector, role: decode}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: router}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: nixl-connector, role: router}
