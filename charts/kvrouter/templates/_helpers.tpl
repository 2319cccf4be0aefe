{{/*
No two release names share a full name. One that is too long, or not valid for a Service, is
shortened and gains a hash.
*/}}
{{- define "kvrouter.fullname" -}}
{{- $release := .Release.Name -}}
{{- if .Values.fullnameOverride -}}
{{- .Values.fullnameOverride -}}
{{- else if eq $release "kvrouter" -}}
kvrouter
{{- else if regexMatch "^[a-z][a-z0-9-]{0,39}$" $release -}}
{{- $release }}-kvrouter
{{- else -}}
kvrouter-{{ $release | replace "." "-" | trunc 30 | trimAll "-" }}-{{ $release | sha256sum | trunc 8 }}
{{- end -}}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "kvrouter.selector" -}}
app.kubernetes.io/name: kvrouter
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ index . 1 }}
{{- end }}

{{/* Takes (list $ COMPONENT), and then any labels of that one object, which win over commonLabels. */}}
{{- define "kvrouter.labels" -}}
{{- $root := first . -}}
{{ include "kvrouter.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" }}
{{- with merge (dict) (slice . 2 | first | default dict) ($root.Values.commonLabels | default dict) }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "kvrouter.metadata" -}}
name: {{ include "kvrouter.fullname" . | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "kvrouter.labels" (list . "router") | nindent 2 }}
{{- end }}

{{- define "kvrouter.image" -}}
{{- with .Values.image.digest -}}
{{ $.Values.image.repository }}@{{ . }}
{{- else -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion | toYaml | trimAll "\"" }}
{{- end -}}
{{- end }}

{{- define "kvrouter.serviceAccount" -}}
{{ .Values.serviceAccount.name | default (include "kvrouter.fullname" .) }}
{{- end }}

{{- define "kvrouter.keysSecret" -}}
{{ .Values.keys.existingSecret | default (include "kvrouter.fullname" .) }}
{{- end }}

{{- define "kvrouter.workersNamespace" -}}
{{ .Values.discovery.namespace | default .Release.Namespace }}
{{- end }}

{{- define "kvrouter.hasRedis" -}}
{{ if or .Values.redis.url .Values.redis.existingSecret .Values.redis.bundled.enabled }}true{{ end }}
{{- end }}

{{/* The emptyDir that outlives the router's container, unless its state is kept elsewhere. */}}
{{- define "kvrouter.stateDir" -}}
{{ if not (or (include "kvrouter.hasRedis" .) .Values.config.state_dir) }}/var/lib/kvrouter-state{{ end }}
{{- end }}

{{/* Empty if that port is closed. */}}
{{- define "kvrouter.metricsPort" -}}
{{ with .Values.monitoring.port }}{{ int . }}{{ else }}{{ if .Values.monitoring.serviceMonitor.enabled }}9090{{ end }}{{ end }}
{{- end }}

{{/* `picker`, as YAML. The defaults are repeated, as `--reuse-values` keeps an older chart's. */}}
{{- define "kvrouter.picker" -}}
{{- $given := .Values.picker | default dict -}}
{{- $pool := merge (deepCopy ($given.pool | default dict)) (dict "failureMode" "FailClose" "targetPorts" (list .Values.discovery.port)) -}}
{{- $picker := merge (dict "pool" $pool) (omit $given "pool") (dict "port" 9002 "healthPort" 9003) -}}
{{- toYaml (set $picker "tls" (dig "tls" true $given)) -}}
{{- end }}

{{/* The name of the InferencePool that the router follows, if any. */}}
{{- define "kvrouter.pool" -}}
{{- if (include "kvrouter.picker" . | fromYaml).pool.matchLabels -}}
{{- include "kvrouter.fullname" . -}}
{{- else -}}
{{- .Values.discovery.pool | default "" -}}
{{- end -}}
{{- end }}

{{- define "kvrouter.watchesPods" -}}
{{ if or .Values.discovery.podSelector (include "kvrouter.pool" .) }}true{{ end }}
{{- end }}

{{- define "kvrouter.hasWorkers" -}}
{{ if or (include "kvrouter.watchesPods" .) .Values.discovery.dns .Values.workers }}true{{ end }}
{{- end }}

{{/* The router's configuration file. */}}
{{- define "kvrouter.config" -}}
{{- $discovery := .Values.discovery -}}
{{- $config := dict "drain_seconds" .Values.shutdown.drainSeconds -}}
{{- $wanted := dict "workers" .Values.workers "discover_dns" $discovery.dns "discover_pool" (include "kvrouter.pool" .) "state_dir" (include "kvrouter.stateDir" .) -}}
{{- if include "kvrouter.watchesPods" . -}}
  {{- $_ := set $wanted "discover_namespace" (include "kvrouter.workersNamespace" .) -}}
{{- end -}}
{{- if $discovery.podSelector -}}
  {{- $_ := set $wanted "discover_pods" $discovery.podSelector -}}
  {{- $_ = set $wanted "discover_port" $discovery.port -}}
{{- end -}}
{{- if or (include "kvrouter.watchesPods" .) $discovery.dns -}}
  {{- $_ := set $wanted "discover_events_port" $discovery.eventsPort -}}
  {{- $_ = set $wanted "discover_replay_port" $discovery.replayPort -}}
{{- end -}}
{{- if include "kvrouter.hasRedis" . -}}
  {{- $_ := set $wanted "redis_prefix" (printf "%s.%s" .Release.Namespace (include "kvrouter.fullname" .)) -}}
{{- end -}}
{{- range $name, $value := $wanted }}{{ if $value }}{{ $_ := set $config $name $value }}{{ end }}{{ end -}}
{{- range $name, $value := .Values.config }}{{ $_ := set $config $name $value }}{{ end -}}
{{- toYaml $config -}}
{{- end }}

{{- define "kvrouter.scheme" -}}
{{ if (.Values.tls).existingSecret }}https{{ else }}http{{ end }}
{{- end }}
