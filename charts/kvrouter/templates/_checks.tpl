{{/* Not empty if a tenant has a key, or may: without a cluster, the chart cannot see into your Secret. */}}
{{- define "kvrouter.hasTenantKeys" -}}
{{- $tenants := (.Values.tenants).list -}}
{{- with (.Values.tenants).existingSecret -}}
  {{- $file := dig "data" "tenants.yaml" "" (lookup "v1" "Secret" $.Release.Namespace .) | b64dec | fromYaml -}}
  {{- if kindIs "slice" $file.tenants }}{{ $tenants = $file.tenants }}{{ else }}true{{ end -}}
{{- end -}}
{{- range $tenants }}{{ if and (kindIs "map" .) .keys }}true{{ end }}{{ end -}}
{{- end }}

{{/* Not empty if clients need a key. A Secret of yours counts, since the Pod can insist on its api-key. */}}
{{- define "kvrouter.hasClientKeys" -}}
{{ if or .Values.keys.api .Values.keys.existingSecret (include "kvrouter.hasTenantKeys" .) }}true{{ end }}
{{- end }}

{{/* Not empty if clients must be asked for a key: the router is published, or any Pod may name a tenant. */}}
{{- define "kvrouter.needsClientKey" -}}
{{ if and (or .Values.ingress.enabled (ne (.Values.service.type | default "ClusterIP") "ClusterIP")) (not (.Values.insecure).publishWithoutKey) }}true{{ end }}
{{- if and (include "kvrouter.hasTenantHeader" .) (not (include "kvrouter.trustsCallers" .)) }}true{{ end }}
{{- end }}

{{- define "kvrouter.hasTenantHeader" -}}
{{ if .Values.config.tenant_header }}true{{ end }}
{{- range .Values.extraEnv }}{{ if eq .name "KVROUTER_TENANT_HEADER" }}true{{ end }}{{ end -}}
{{- end }}

{{/* Not empty if a NetworkPolicy names the router's callers, or the values say that none need be. */}}
{{- define "kvrouter.trustsCallers" -}}
{{ if or (and .Values.networkPolicy.enabled .Values.networkPolicy.from) (.Values.insecure).tenantsOpenToAnyPod }}true{{ end }}
{{- end }}

{{/* Refuses values that would install and then not work, or not be safe. The schema checks each value alone. */}}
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
  "picker_health_port" "picker.healthPort" "picker_tls" "picker.tls" "metrics_port" "monitoring.port" -}}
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

{{- $variables := list -}}
{{- range $v.extraEnv }}{{ $variables = append $variables .name }}{{ end -}}
{{- $hasHeader := include "kvrouter.hasTenantHeader" . -}}
{{- $hasTenants := or $hasHeader ($v.tenants).list ($v.tenants).existingSecret (has "KVROUTER_TENANTS" $variables) (has "KVROUTER_TENANTS_FILE" $variables) -}}
{{- if not (include "kvrouter.trustsCallers" .) -}}
  {{- $advice := "Set networkPolicy.enabled=true and name your gateway's Pods in networkPolicy.from. If something else keeps other Pods out, set insecure.tenantsOpenToAnyPod=true." -}}
  {{- if and $picker.enabled $hasTenants -}}
    {{- fail (print "The picker trusts its caller with tenants' names and salts, and any Pod could call it. " $advice) -}}
  {{- else if and $hasHeader (not (include "kvrouter.hasClientKeys" .)) -}}
    {{- fail (print "With tenant_header and no keys.api, any Pod could act as any tenant. " $advice) -}}
  {{- end -}}
{{- end -}}
{{- if and (include "kvrouter.needsClientKey" .) (not (include "kvrouter.hasClientKeys" .)) -}}
  {{- fail "An Ingress, or a Service that is not ClusterIP, would publish the router with no client key. Set keys.api or a tenant's key. If something in front checks clients, set insecure.publishWithoutKey=true." -}}
{{- end -}}

{{- $ports := list (int $v.listen.port) -}}
{{- if $picker.enabled }}{{ $ports = concat $ports (list (int $picker.port) (int $picker.healthPort)) }}{{ end -}}
{{- with include "kvrouter.metricsPort" . }}{{ $ports = append $ports (int .) }}{{ end -}}
{{- if ne (len $ports) (len (uniq $ports)) -}}
  {{- fail "listen.port, picker.port, picker.healthPort and monitoring.port must all differ." -}}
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
{{- range $label := list "app.kubernetes.io/name" "app.kubernetes.io/instance" "app.kubernetes.io/component" "app.kubernetes.io/version" "app.kubernetes.io/managed-by" "helm.sh/chart" -}}
  {{- range list "commonLabels" "podLabels" -}}
    {{- if hasKey (get $v . | default dict) $label -}}
      {{- fail (printf "%s may not set %s, which the chart sets." . $label) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end }}
