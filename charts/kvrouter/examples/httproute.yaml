# Sends a Gateway's /v1 requests to the InferencePool of a release named kvrouter.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: kvrouter
spec:
  parentRefs:
    # Name your own Gateway here.
    - name: inference-gateway
  rules:
    - matches:
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - group: inference.networking.k8s.io
          kind: InferencePool
          name: kvrouter
      # Zero turns the gateway's deadline off, which would otherwise cut long replies.
      timeouts: {request: 0s}
