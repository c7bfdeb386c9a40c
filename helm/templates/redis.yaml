{{- if not .Values.redis.existingSecret }}
{{- $name := include "saltern.redisSecret" . }}
{{- $password := include "saltern.keptOrRandom" (list . $name "password") }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels:
    {{- include "saltern.labels" . | nindent 4 }}
data:
  password: {{ b64enc $password }}
  url: {{ printf "redis://:%s@%s:6379" $password $name | b64enc }}
  # Nothing is saved: the replicas rebuild the index in an empty Redis, and stored responses are lost.
  redis.conf: {{ printf "requirepass %s\nsave \"\"\n" $password | b64enc }}
---
{{ include "saltern.redis" (dict "root" . "name" $name "component" "redis" "resources" .Values.redis.resources) }}
{{- end }}
