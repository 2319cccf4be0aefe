{{/* Not empty if clients need a key, or may: the chart cannot see into a Secret of yours. */}}
{{- define "kvrouter.hasClientKeys" -}}
{{- if or .Values.keys.api .Values.keys.existingSecret (.Values.tenants).existingSecret }}true{{ end -}}
{{- range (.Values.tenants).list }}{{ if .keys }}true{{ end }}{{ end -}}
{{- end }}

{{/* Refuses values that would install and then not work. The schema checks each value alone. */}}
{{- define "kvrouter.checks" -}}
{{- $v := .Values -}}

{{- $most := ternary $v.autoscaling.maxReplicas $v.replicaCount $v.autoscaling.enabled | int -}}
{{- if and (gt $most 1) (not (include "kvrouter.hasRedis" .)) -}}
  {{- fail "More than one replica needs Redis, or each would see only its own share of the load. Set redis.bundled.enabled=true, redis.url or redis.existingSecret." -}}
{{- end -}}
{{- if gt (len (compact (list $v.redis.url $v.redis.existingSecret $v.redis.bundled.enabled))) 1 -}}
  {{- fail "Set only one of redis.url, redis.existingSecret and redis.bundled.enabled." -}}
{{- end -}}
{{- if and $v.autoscaling.enabled (gt (int $v.autoscaling.minReplicas) $most) -}}
  {{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas." -}}
{{- end -}}

{{- if and $v.keys.existingSecret (compact (values (omit $v.keys "existingSecret"))) -}}
  {{- fail "keys.existingSecret replaces the other keys.* values. Move them into that Secret." -}}
{{- end -}}
{{- if and ($v.tenants).list ($v.tenants).existingSecret -}}
  {{- fail "Set only one of tenants.list and tenants.existingSecret." -}}
{{- end -}}
{{- if and $v.keys.worker (not (include "kvrouter.hasClientKeys" .)) -}}
  {{- fail "keys.worker needs keys.api or a tenant's key, or the router would lend the engines' key to anyone." -}}
{{- end -}}
{{- range $v.workers -}}
  {{- $worker := ternary (dict "url" .) . (kindIs "string" .) -}}
  {{- if or (hasKey $worker "api_key") (regexMatch "[@?]" (toString $worker.url)) -}}
    {{- fail "`workers` goes into a ConfigMap, so it may hold no api_key and no URL with credentials or a query. Set keys.worker." -}}
  {{- end -}}
{{- end -}}

{{- $elsewhere := dict
  "admin_key" "keys.admin" "api_key" "keys.api" "ingest_key" "keys.ingest" "worker_key" "keys.worker"
  "tenants" "tenants.list" "tenants_file" "tenants.existingSecret"
  "tls_cert" "tls.existingSecret" "tls_key" "tls.existingSecret"
  "redis_url" "redis.url" "workers" "workers" "host" "listen.host" "port" "listen.port"
  "drain_seconds" "shutdown.drainSeconds" "discover_pods" "discovery.podSelector"
  "discover_namespace" "discovery.namespace" "discover_port" "discovery.port"
  "discover_events_port" "discovery.eventsPort" "discover_replay_port" "discovery.replayPort"
  "discover_dns" "discovery.dns" "discover_pool" "discovery.pool" "picker_port" "picker.port"
  "picker_health_port" "picker.healthPort" "picker_tls" "picker.tls" -}}
{{- range $name, $value := $elsewhere -}}
  {{- if hasKey $v.config $name }}{{ fail (printf "Set %s in place of config.%s." $value $name) }}{{ end -}}
{{- end -}}

{{- if and $v.discovery.podSelector (include "kvrouter.pool" .) -}}
  {{- fail "An InferencePool has its own selector. Drop discovery.podSelector." -}}
{{- end -}}
{{- $picker := include "kvrouter.picker" . | fromYaml -}}
{{- if $picker.pool.matchLabels -}}
  {{- if not $picker.enabled -}}
    {{- fail "picker.pool needs picker.enabled=true." -}}
  {{- else if $v.discovery.pool -}}
    {{- fail "Set only one of picker.pool.matchLabels, which makes a pool, and discovery.pool, which names yours." -}}
  {{- else if ne (include "kvrouter.workersNamespace" .) .Release.Namespace -}}
    {{- fail "An InferencePool, its Pods and its picker share a namespace. Install the release there, and drop discovery.namespace." -}}
  {{- end -}}
{{- end -}}
{{- if and $picker.enabled (lt (len (uniq (list (int $picker.port) (int $picker.healthPort) (int $v.listen.port)))) 3) -}}
  {{- fail "picker.port, picker.healthPort and listen.port must all differ." -}}
{{- end -}}

{{- if not (or $v.serviceAccount.create $v.serviceAccount.name) -}}
  {{- fail "serviceAccount.create=false needs serviceAccount.name." -}}
{{- end -}}
{{- if and $v.ingress.enabled $v.ingress.tlsSecretName (not $v.ingress.host) -}}
  {{- fail "ingress.tlsSecretName needs ingress.host." -}}
{{- end -}}
{{- if and $v.networkPolicy.workers.matchLabels (not $v.networkPolicy.enabled) -}}
  {{- fail "networkPolicy.workers protects nothing without networkPolicy.enabled=true." -}}
{{- end -}}
{{- range list "name" "instance" "component" "version" "managed-by" -}}
  {{- if hasKey $v.podLabels (print "app.kubernetes.io/" .) -}}
    {{- fail (printf "podLabels may not set app.kubernetes.io/%s, which the chart sets." .) -}}
  {{- end -}}
{{- end -}}
{{- end }}
