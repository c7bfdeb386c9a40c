{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "saltern.name" . }}
  labels: {{ include "saltern.labels" . | fromYaml | merge (dict) .Values.podMonitor.labels | toJson }}
spec:
  # Every pod would answer for the whole cluster, so only one is asked.
  selector:
    matchLabels:
      {{- include "saltern.selector" . | nindent 6 }}
      app.kubernetes.io/component: head
  podMetricsEndpoints:
    - port: serve
      path: /metrics
      interval: {{ .Values.podMonitor.interval }}
      authorization:
        credentials: {name: {{ include "saltern.adminSecret" . | quote }}, key: admin-key}
{{- end }}
{{- if .Values.grafanaDashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "saltern.name" . }}-dashboard
  labels: {{ include "saltern.labels" . | fromYaml | merge (dict) .Values.grafanaDashboard.labels | toJson }}
data:
  saltern.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
