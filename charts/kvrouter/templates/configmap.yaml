apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvrouter.metadata" . | nindent 2 }}
data:
  config.yaml: |
    {{- include "kvrouter.config" . | nindent 4 }}
