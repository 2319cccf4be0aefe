# The router as the endpoint picker for the engines in vllm.yaml. httproute.yaml sends traffic.
picker:
  enabled: true
  pool:
    matchLabels: {app: vllm}
