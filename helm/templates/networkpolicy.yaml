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
    - ports: [{port: 8000}]
      {{- with .Values.networkPolicy.apiFrom }}
      from: {{ toJson . }}
      {{- end }}
    {{- with .Values.networkPolicy.operatorFrom }}
    # The operator deploys through the dashboard, and checks Serve's proxy on the head.
    - ports: [{port: 8265}, {port: 8000}]
      from: {{ toJson . }}
    {{- end }}
{{- end }}
