apiVersion: v1
kind: Pod
metadata:
  name: {{ include "kvrouter.fullname" . }}-test
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvrouter.labels" (list . "test") | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  serviceAccountName: {{ include "kvrouter.serviceAccount" . | quote }}
  automountServiceAccountToken: false
  enableServiceLinks: false
  securityContext:
    {{- toYaml .Values.podSecurityContext | nindent 4 }}
  containers:
    - name: test
      image: {{ include "kvrouter.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: [python, -c]
      args:
        - |
          {{- .Files.Get "files/check.py" | trim | nindent 10 }}
      env:
        - name: ROUTER_URL
          value: {{ include "kvrouter.scheme" . }}://{{ include "kvrouter.fullname" . }}:{{ .Values.service.port | int }}
        - name: EXPECT_WORKERS
          value: {{ include "kvrouter.hasWorkers" . | quote }}
        - name: EXPECT_CLIENT_KEY
          value: {{ include "kvrouter.needsClientKey" . | quote }}
        - name: ADMIN_KEY
          valueFrom:
            secretKeyRef: {name: {{ include "kvrouter.keysSecret" . | quote }}, key: admin-key}
        {{- with (.Values.tls).existingSecret }}
        - name: ROUTER_CERTIFICATE
          valueFrom:
            secretKeyRef: {name: {{ . | quote }}, key: tls.crt}
        {{- end }}
      resources:
        requests: {cpu: 10m, memory: 32Mi}
        limits: {memory: 128Mi}
      securityContext:
        {{- toYaml .Values.securityContext | nindent 8 }}
  {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" }}
  {{- with get $.Values $field }}
  {{- dict $field . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
