{{- $name := include "kvrouter.fullname" . }}
{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "kvrouter.metadata" . | nindent 2 }}
    {{- with $monitoring.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "kvrouter.selector" (list . "router") | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ $monitoring.serviceMonitor.interval }}
      {{- if (.Values.tls).existingSecret }}
      scheme: https
      tlsConfig: {{ $monitoring.serviceMonitor.tlsConfig | default (dict "insecureSkipVerify" true) | toJson }}
      {{- end }}
{{- end }}
{{- if $monitoring.rules.enabled }}
{{- $scope := printf "namespace=%q, job=%q" .Release.Namespace $name }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "kvrouter.metadata" . | nindent 2 }}
    {{- with $monitoring.rules.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "SCOPE" $scope | replace "FIRST_TOKEN_SECONDS" (toString $monitoring.rules.firstTokenSeconds) | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard.enabled }}
{{- $release := printf "%s/%s" .Release.Namespace $name }}
{{- $dashboard := .Files.Get "files/dashboard.json" | fromJson }}
{{- $_ := set $dashboard "uid" (print "kvrouter-" ($release | sha256sum | trunc 12)) }}
{{- $_ = set $dashboard "title" (printf "kvrouter (%s)" $release) }}
{{- range $variable := $dashboard.templating.list }}
  {{- with get (dict "namespace" $.Release.Namespace "job" $name) $variable.name }}
    {{- $_ = set $variable "current" (dict "text" . "value" .) }}
  {{- end }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvrouter.labels" (list . "router") | nindent 4 }}
    {{- with $monitoring.dashboard.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
data:
  {{- /* Grafana's sidecar writes every ConfigMap's files into one folder. */}}
  {{ $name }}.{{ .Release.Namespace }}.json: {{ toJson $dashboard | quote }}
{{- end }}
