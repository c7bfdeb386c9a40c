{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "saltern.name" . }}
  labels:
    {{- include "saltern.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "saltern.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "saltern.selector" . | nindent 14 }}
    - ports: [{port: {{ include "saltern.ingressPort" . }}}{{ if include "saltern.legacy" . }}, {port: 8000}{{ end }}]
      {{- with .Values.networkPolicy.apiFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- with .Values.networkPolicy.operatorFrom }}
    # The operator deploys through the dashboard, and looks for Serve's proxy on the head.
    - ports: [{port: 8265}, {port: 8000}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
