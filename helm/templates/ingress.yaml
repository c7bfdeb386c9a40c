{{- with .Values.ingress }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "saltern.name" $ }}
  labels:
    {{- include "saltern.labels" $ | nindent 4 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls:
    - hosts: [{{ quote .host }}]
      secretName: {{ quote .tlsSecret }}
  {{- end }}
  rules:
    - host: {{ required "ingress.enabled needs ingress.host" .host | quote }}
      http:
        paths:
          {{- /* /admin and /metrics stay inside the cluster. */}}
          {{- range list "/v1" "/v2" "/tokenize" "/detokenize" "/health" }}
          - path: {{ . }}
            pathType: Prefix
            backend:
              service:
                name: {{ include "saltern.entry" $ }}
                port: {number: 8000}
          {{- end }}
{{- end }}
{{- end }}
