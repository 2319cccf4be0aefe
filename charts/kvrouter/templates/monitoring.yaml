{{- $name := include "kvrouter.fullname" . }}
{{- $monitoring := .Values.monitoring }}
{{- with include "kvrouter.metricsPort" . }}
---
# Its series name tenants and take no key, so it stays inside the cluster whatever `service.type` is.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-metrics
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "kvrouter.labels" (list $ "metrics") | nindent 4 }}
spec:
  type: ClusterIP
  selector:
    {{- include "kvrouter.selector" (list $ "router") | nindent 4 }}
  ports:
    - {name: metrics, port: {{ . }}, targetPort: metrics}
{{- end }}
{{- if $monitoring.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvrouter.labels" (list . "router" $monitoring.serviceMonitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "kvrouter.selector" (list . "metrics") | nindent 6 }}
  endpoints:
    - port: metrics
      # The rules and the dashboard look for this job, which would otherwise be the Service's name.
      relabelings: [{action: replace, targetLabel: job, replacement: {{ $name | quote }}}]
      path: /metrics
      interval: {{ $monitoring.serviceMonitor.interval }}
{{- end }}
{{- if $monitoring.rules.enabled }}
{{- $scope := printf "namespace=%q, job=%q" .Release.Namespace $name }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvrouter.labels" (list . "router" $monitoring.rules.labels) | nindent 4 }}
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
    {{- include "kvrouter.labels" (list . "router" $monitoring.dashboard.labels) | nindent 4 }}
data:
  {{- /* Grafana's sidecar writes every ConfigMap's files into one folder. */}}
  {{ $name }}.{{ .Release.Namespace }}.json: {{ toJson $dashboard | quote }}
{{- end }}
