{{- $service := .Values.service }}
{{- /* Two load balancers would claim one address. */}}
{{- if include "saltern.keepsLegacy" . }}{{ $service = dict "type" "ClusterIP" "annotations" dict }}{{ end }}
# KubeRay's Service would select every worker, and would take no change of type or annotations.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "saltern.service" . }}
  labels:
    {{- include "saltern.labels" . | nindent 4 }}
  annotations: {{ toJson $service.annotations }}
spec:
  type: {{ $service.type }}
  selector:
    {{- include "saltern.selector" . | nindent 4 }}
    app.kubernetes.io/component: ingress
  ports:
    - {name: serve, port: 8000, targetPort: api}
