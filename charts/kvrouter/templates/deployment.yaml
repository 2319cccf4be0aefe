{{- include "kvrouter.checks" . -}}
{{- $name := include "kvrouter.fullname" . -}}
{{- $picker := include "kvrouter.picker" . | fromYaml -}}
{{- $tenantsSecret := (.Values.tenants).existingSecret | default (ternary "" $name (empty (.Values.tenants).list)) -}}
{{- $tlsSecret := (.Values.tls).existingSecret -}}
{{- $scheme := include "kvrouter.scheme" . | upper -}}
{{- $metricsPort := include "kvrouter.metricsPort" . -}}
{{- $stateDir := include "kvrouter.stateDir" . -}}
{{- /* A router that needs a client key does not start from a Secret of yours that lacks it. */ -}}
{{- $needsApiKey := and (include "kvrouter.needsClientKey" .) (not (include "kvrouter.hasTenantKeys" .)) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvrouter.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount | int }}
  {{- else }}
  {{- /* An upgrade that took this field away would drop a running release to one replica. */}}
  {{- with lookup "apps/v1" "Deployment" .Release.Namespace $name }}
  replicas: {{ int .spec.replicas }}
  {{- end }}
  {{- end }}
  strategy:
    {{- eq .Values.strategy.type "Recreate" | ternary (pick .Values.strategy "type") .Values.strategy | toYaml | nindent 4 }}
  selector:
    matchLabels:
      {{- include "kvrouter.selector" (list . "router") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvrouter.labels" (list . "router" .Values.podLabels) | nindent 8 }}
      annotations:
        checksum/config: {{ include "kvrouter.config" . | sha256sum | quote }}
        {{- /* Of the given keys alone: a generated one differs each time it is rendered. */}}
        checksum/keys: {{ list .Release.Namespace $name .Values.keys .Values.redis.url .Values.redis.bundled.enabled | toJson | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ include "kvrouter.serviceAccount" . | quote }}
      automountServiceAccountToken: {{ not (empty (include "kvrouter.watchesPods" .)) }}
      # A Service named kvrouter would otherwise set KVROUTER_PORT to tcp://...
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.shutdown.preStopSeconds .Values.shutdown.drainSeconds 10 }}
      securityContext:
        {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: router
          image: {{ include "kvrouter.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [kvrouter]
          args:
            - serve
            - --config=/etc/kvrouter/config.yaml
            - {{ print "--host=" .Values.listen.host | quote }}
            - --port={{ .Values.listen.port | int }}
            {{- with $metricsPort }}
            - --metrics-port={{ . }}
            {{- end }}
            {{- if $tlsSecret }}
            - --tls-cert=/etc/kvrouter-tls/tls.crt
            - --tls-key=/etc/kvrouter-tls/tls.key
            {{- end }}
            {{- if $tenantsSecret }}
            - --tenants-file=/etc/kvrouter-tenants/tenants.yaml
            {{- end }}
            {{- if $picker.enabled }}
            - --picker-port={{ int $picker.port }}
            - --picker-health-port={{ int $picker.healthPort }}
            - {{ ternary "--picker-tls" "--no-picker-tls" $picker.tls }}
            {{- end }}
          env:
            - {name: HF_HOME, value: /var/cache/kvrouter}
            {{- range $variable, $key := dict "KVROUTER_ADMIN_KEY" "admin-key" "KVROUTER_API_KEY" "api-key" "KVROUTER_INGEST_KEY" "ingest-key" "KVROUTER_WORKER_KEY" "worker-key" "HF_TOKEN" "hf-token" }}
            - name: {{ $variable }}
              valueFrom:
                secretKeyRef:
                  name: {{ include "kvrouter.keysSecret" $ | quote }}
                  key: {{ $key }}
                  optional: {{ not (or (eq $key "admin-key") (and (eq $key "api-key") $needsApiKey)) }}
            {{- end }}
            {{- if include "kvrouter.hasRedis" . }}
            - name: KVROUTER_REDIS_URL
              valueFrom:
                secretKeyRef:
                  name: {{ .Values.redis.existingSecret | default $name | quote }}
                  key: redis-url
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- with .Values.envFrom }}
          envFrom:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: http, containerPort: {{ .Values.listen.port | int }}}
            {{- with $metricsPort }}
            - {name: metrics, containerPort: {{ . }}}
            {{- end }}
            {{- if $picker.enabled }}
            - {name: picker, containerPort: {{ int $picker.port }}}
            - {name: picker-health, containerPort: {{ int $picker.healthPort }}}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 3
            timeoutSeconds: 3
            failureThreshold: 3
          # Patient, because a restart ends every stream.
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          {{- if .Values.shutdown.preStopSeconds }}
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ .Values.shutdown.preStopSeconds | int | quote }}]
          {{- end }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/kvrouter, readOnly: true}
            {{- if $tenantsSecret }}
            {{- /* The kubelet would never update a file that is mounted with subPath. */}}
            - {name: tenants, mountPath: /etc/kvrouter-tenants, readOnly: true}
            {{- end }}
            {{- if $tlsSecret }}
            - {name: tls, mountPath: /etc/kvrouter-tls, readOnly: true}
            {{- end }}
            {{- with $stateDir }}
            - {name: router-state, mountPath: {{ . }}}
            {{- end }}
            - {name: tokenizers, mountPath: /var/cache/kvrouter}
            - {name: tmp, mountPath: /tmp}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        {{- with .Values.extraContainers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ $name | quote }}}
        {{- if $tenantsSecret }}
        - name: tenants
          secret:
            secretName: {{ $tenantsSecret | quote }}
            items: [{key: tenants.yaml, path: tenants.yaml}]
        {{- end }}
        {{- if $tlsSecret }}
        - name: tls
          secret: {secretName: {{ $tlsSecret | quote }}}
        {{- end }}
        {{- if $stateDir }}
        - name: router-state
          emptyDir: {}
        {{- end }}
        - name: tokenizers
          emptyDir: {sizeLimit: {{ .Values.tokenizerCache.sizeLimit | quote }}}
        - name: tmp
          emptyDir: {}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      affinity:
        {{- if .Values.affinity }}
        {{- toYaml .Values.affinity | nindent 8 }}
        {{- else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "kvrouter.selector" (list . "router") | nindent 20 }}
        {{- end }}
      {{- range $field := list "initContainers" "imagePullSecrets" "nodeSelector" "tolerations" "topologySpreadConstraints" "priorityClassName" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
