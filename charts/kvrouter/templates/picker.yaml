{{- $picker := include "kvrouter.picker" . | fromYaml }}
{{- if $picker.enabled }}
{{- $service := printf "%s-picker" (include "kvrouter.fullname" .) }}
# The picker trusts its caller, so it stays inside the cluster whatever `service.type` is.
apiVersion: v1
kind: Service
metadata:
  name: {{ $service | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvrouter.labels" (list . "picker") | nindent 4 }}
spec:
  type: ClusterIP
  selector:
    {{- include "kvrouter.selector" (list . "router") | nindent 4 }}
  ports:
    - {name: grpc-ext-proc, port: {{ int $picker.port }}, targetPort: picker, appProtocol: http2}
    - {name: grpc-health, port: {{ int $picker.healthPort }}, targetPort: picker-health}
{{- with $picker.pool.matchLabels }}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "kvrouter.metadata" $ | nindent 2 }}
  {{- with $picker.pool.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  selector:
    matchLabels:
      {{- toYaml . | nindent 6 }}
  targetPorts:
    {{- range $picker.pool.targetPorts }}
    - number: {{ int . }}
    {{- end }}
  endpointPickerRef:
    name: {{ $service | quote }}
    port: {number: {{ int $picker.port }}}
    failureMode: {{ $picker.pool.failureMode }}
{{- end }}
{{- end }}
