{{- $name := include "kvrouter.fullname" . }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- $keys := .Values.keys }}
{{- $data := dict "redis-url" .Values.redis.url }}
{{- if not $keys.existingSecret }}
  {{- $admin := $keys.admin | default (get $kept "admin-key" | b64dec) | default (randAlphaNum 40) }}
  {{- $data = merge $data (dict "admin-key" $admin "api-key" $keys.api "ingest-key" $keys.ingest "worker-key" $keys.worker "hf-token" $keys.huggingFace) }}
{{- end }}
{{- with (.Values.tenants).list }}
  {{- $_ := set $data "tenants.yaml" (dict "tenants" . | toYaml) }}
{{- end }}
{{- if .Values.redis.bundled.enabled }}
  {{- $password := get $kept "redis-password" | b64dec | default (randAlphaNum 40) }}
  {{- $_ := set $data "redis-password" $password }}
  {{- $_ = set $data "redis-url" (printf "redis://:%s@%s-redis:6379/0" $password $name) }}
{{- end }}
{{- if compact (values $data) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvrouter.metadata" . | nindent 2 }}
type: Opaque
data:
  {{- range $key, $value := $data }}
  {{- if $value }}
  {{ $key }}: {{ $value | b64enc | quote }}
  {{- end }}
  {{- end }}
{{- end }}
