{{- if not .Values.secrets.adminKey }}
{{- $name := include "saltern.adminSecret" . }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels:
    {{- include "saltern.labels" . | nindent 4 }}
data:
  admin-key: {{ include "saltern.keptOrRandom" (list . $name "admin-key") | b64enc }}
{{- end }}
