apiVersion: v1
kind: Service
metadata:
  {{- include "kvrouter.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "kvrouter.selector" (list . "router") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port | int }}, targetPort: http{{ if (.Values.tls).existingSecret }}, appProtocol: https{{ end }}}
