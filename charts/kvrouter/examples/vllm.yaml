# Two vLLM engines, one GPU each. vllm-values.yaml puts the router in front of them.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  # The first pull of the image and the model is slow.
  progressDeadlineSeconds: 1800
  # A new Pod is ready before an old one leaves, and then pulls the old one's sessions from it.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
      annotations:
        # Change the group with the weights: KV from other weights gives wrong output, and no error.
        kvrouter.io/peer: '{"port": 5710, "group": "qwen3-0.6b-rev1"}'
    spec:
      # A Service named vllm would otherwise set VLLM_PORT, which vLLM reads.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 330
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.34.0
          command: [vllm, serve, Qwen/Qwen3-0.6B]
          args:
            - --port=8000
            - --enable-prefix-caching
            - --enable-prompt-tokens-details
            - --enable-scale-out
            - --kv-events-config
            - '{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'
            # In production, make this tier larger than the GPU's cache, and /dev/shm larger still.
            - --kv-transfer-config
            - >-
              {"kv_connector":"OffloadingConnector","kv_role":"kv_both","kv_connector_extra_config":{
              "spec_name":"TieringOffloadingSpec","cpu_bytes_to_use":17179869184,
              "self_describing_kv_events":true,"offload_prompt_only":false,
              "secondary_tiers":[{"type":"p2p","host":"$(POD_IP)","port":5710}]}}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          ports:
            - {name: http, containerPort: 8000}
            - {name: events, containerPort: 5557}
            - {name: replay, containerPort: 5657}
            - {name: peer, containerPort: 5710}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          # The router stops sending as soon as the Pod is terminating. Meanwhile its streams end,
          # and its peers pull each of its sessions that comes back.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "300"]
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 18Gi}
---
# The event ports give prompts' tokens to whoever connects, so only the router may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: vllm
spec:
  podSelector:
    matchLabels: {app: vllm}
  policyTypes: [Ingress]
  ingress:
    # A gateway sends requests straight to the engine that the picker names.
    - ports: [{port: 8000}]
    - ports: [{port: 5557}, {port: 5657}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: kvrouter, app.kubernetes.io/component: router}
    # Peers move KV over ports that NIXL picks itself.
    - from:
        - podSelector:
            matchLabels: {app: vllm}
