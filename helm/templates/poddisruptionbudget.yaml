{{- if .Values.podDisruptionBudget.enabled }}
{{- $replicas := include "saltern.minReplicas" . }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "saltern.name" . }}
  labels:
    {{- include "saltern.labels" . | nindent 4 }}
spec:
  # Kubernetes takes only a whole minAvailable for pods whose owner has no scale, as a RayCluster has none.
  minAvailable: {{ sub $replicas .Values.podDisruptionBudget.maxUnavailable | max 0 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "saltern.selector" . | nindent 6 }}
      app.kubernetes.io/component: worker
{{- end }}
