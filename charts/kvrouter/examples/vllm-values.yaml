# The router for the engines in vllm.yaml.
discovery:
  podSelector: app=vllm
