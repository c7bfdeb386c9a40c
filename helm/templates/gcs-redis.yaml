{{- if include "saltern.runsGcsRedis" . }}
{{- $name := include "saltern.gcsRedis" . }}
{{- $password := include "saltern.keptOrRandom" (list . $name "password") }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels:
    {{- include "saltern.labels" . | nindent 4 }}
data:
  password: {{ b64enc $password }}
  # Every write is on disk before its reply: a head that missed one would not know a running replica.
  redis.conf: {{ printf "requirepass %s\ndir /data\nsave \"\"\nappendonly yes\nappendfsync always\n" $password | b64enc }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  labels:
    {{- include "saltern.labels" . | nindent 4 }}
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.faultTolerance.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.faultTolerance.size }}}
---
{{ include "saltern.redis" (dict "root" . "name" $name "component" "gcs-redis" "resources" .Values.faultTolerance.resources "claim" $name) }}
{{- end }}
