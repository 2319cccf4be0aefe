{{- if .Values.networkPolicy.enabled }}
{{- $name := include "kvrouter.fullname" . }}
{{- $picker := include "kvrouter.picker" . | fromYaml }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvrouter.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvrouter.selector" (list . "router") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: {{ .Values.listen.port | int }}
        {{- if $picker.enabled }}
        - port: {{ int $picker.port }}
        - port: {{ int $picker.healthPort }}
        {{- end }}
      {{- with .Values.networkPolicy.from }}
      from:
        {{- toYaml . | nindent 8 }}
        - podSelector:
            matchLabels:
              {{- include "kvrouter.selector" (list $ "test") | nindent 14 }}
      {{- end }}
    {{- with include "kvrouter.metricsPort" . }}
    - ports:
        - port: {{ . }}
      {{- with $.Values.networkPolicy.metricsFrom | default $.Values.networkPolicy.from }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
{{- if .Values.redis.bundled.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-redis
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvrouter.labels" (list . "redis") | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "kvrouter.selector" (list . "redis") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 6379
      from:
        - podSelector:
            matchLabels:
              {{- include "kvrouter.selector" (list . "router") | nindent 14 }}
{{- end }}
{{- with .Values.networkPolicy.workers.matchLabels }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-workers.{{ $.Release.Namespace }}
  namespace: {{ include "kvrouter.workersNamespace" $ | quote }}
  labels:
    {{- include "kvrouter.labels" (list $ "router") | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- toYaml . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        {{- range $.Values.networkPolicy.workers.openPorts | default $picker.pool.targetPorts }}
        - port: {{ int . }}
        {{- end }}
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ $.Release.Namespace | quote }}
          podSelector:
            matchLabels:
              {{- include "kvrouter.selector" (list $ "router") | nindent 14 }}
        # Engines reach each other for tensor parallelism and KV transfer.
        - podSelector:
            matchLabels:
              {{- toYaml . | nindent 14 }}
{{- end }}
{{- end }}
