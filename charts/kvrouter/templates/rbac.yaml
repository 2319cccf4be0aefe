{{- if and .Values.rbac.create (include "kvrouter.watchesPods" .) }}
{{- /* Releases of one name, in several namespaces, may all watch the same one. */}}
{{- $name := printf "%s.%s" (include "kvrouter.fullname" .) .Release.Namespace }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name | quote }}
  namespace: {{ include "kvrouter.workersNamespace" . | quote }}
  labels:
    {{- include "kvrouter.labels" (list . "router") | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  {{- with include "kvrouter.pool" . }}
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    resourceNames: [{{ quote . }}]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name | quote }}
  namespace: {{ include "kvrouter.workersNamespace" . | quote }}
  labels:
    {{- include "kvrouter.labels" (list . "router") | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: {{ $name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "kvrouter.serviceAccount" . | quote }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
