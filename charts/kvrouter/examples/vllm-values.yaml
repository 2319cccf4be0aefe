# The router for the engines in vllm.yaml.
discovery:
  podSelector: app=vllm

# Only the router may read the engines' events, which hold prompts' tokens.
networkPolicy:
  enabled: true
  workers:
    matchLabels: {app: vllm}
