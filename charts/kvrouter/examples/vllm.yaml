# Two vLLM engines, one GPU each. vllm-values.yaml puts the router in front of them.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  # The first pull of the image and the model is slow.
  progressDeadlineSeconds: 1800
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      # A Service named vllm would otherwise set VLLM_PORT, which vLLM reads.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 150
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          command: [vllm, serve, Qwen/Qwen3-0.6B]
          args:
            - --port=8000
            - --enable-prefix-caching
            - --enable-prompt-tokens-details
            - --kv-events-config
            - '{"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:5557","replay_endpoint":"tcp://*:5657"}'
          ports:
            - {name: http, containerPort: 8000}
            - {name: events, containerPort: 5557}
            - {name: replay, containerPort: 5657}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
          # The router stops sending as soon as the Pod is terminating. Running streams end meanwhile.
          lifecycle:
            preStop:
              exec:
                command: [sleep, "120"]
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
