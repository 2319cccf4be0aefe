{{- if .Values.redis.bundled.enabled }}
{{- $redis := .Values.redis.bundled }}
{{- $name := include "kvrouter.fullname" . }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-redis
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvrouter.labels" (list . "redis") | nindent 4 }}
spec:
  selector:
    {{- include "kvrouter.selector" (list . "redis") | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-redis
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvrouter.labels" (list . "redis") | nindent 4 }}
spec:
  replicas: 1
  # Two at once would split the routers between them. Routers serve on while Redis is away.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "kvrouter.selector" (list . "redis") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "kvrouter.labels" (list . "redis") | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        {{- toYaml $redis.podSecurityContext | nindent 8 }}
      containers:
        - name: redis
          image: {{ $redis.image | quote }}
          command: [redis-server]
          args: [--requirepass, $(REDIS_PASSWORD), --save, "", --maxmemory, {{ $redis.maxMemory | quote }}]
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ $name | quote }}, key: redis-password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 3
          livenessProbe:
            tcpSocket: {port: redis}
            failureThreshold: 6
          resources:
            {{- toYaml $redis.resources | nindent 12 }}
          securityContext:
            {{- toYaml .Values.securityContext | nindent 12 }}
      {{- range $field, $value := dict "imagePullSecrets" .Values.imagePullSecrets "nodeSelector" $redis.nodeSelector "tolerations" $redis.tolerations }}
      {{- with $value }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
{{- end }}
