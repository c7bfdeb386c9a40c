{{/* KubeRay refuses a longer name, since it adds suffixes. */}}
{{- define "saltern.name" -}}
{{- $name := contains "saltern" .Release.Name | ternary .Release.Name (printf "%s-saltern" .Release.Name) -}}
{{- if gt (len $name) 47 -}}
{{- $name = printf "%s-%s" (trunc 40 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{/* KubeRay overwrites app.kubernetes.io/name on its pods, so nothing selects by that. */}}
{{- define "saltern.selector" -}}
app.kubernetes.io/part-of: saltern
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "saltern.labels" -}}
{{ include "saltern.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ .Chart.Name }}-{{ .Chart.Version }}
{{- end }}

{{- define "saltern.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "saltern.minReplicas" -}}
{{ .Values.autoscaling.enabled | ternary .Values.autoscaling.minReplicas (.Values.config.replicas | default 1) }}
{{- end }}

{{- define "saltern.maxReplicas" -}}
{{ .Values.autoscaling.enabled | ternary .Values.autoscaling.maxReplicas (.Values.config.replicas | default 1) }}
{{- end }}

{{/* Of one replica. */}}
{{- define "saltern.ranks" -}}
{{ mul (.Values.config.tensor_parallel_size | default 1) (.Values.config.context_parallel_size | default 1) }}
{{- end }}

{{- define "saltern.adminSecret" -}}
{{ .Values.secrets.adminKey | default (printf "%s-admin" (include "saltern.name" .)) }}
{{- end }}

{{- define "saltern.redisSecret" -}}
{{ .Values.redis.existingSecret | default (printf "%s-redis" (include "saltern.name" .)) }}
{{- end }}

{{/* (list . SECRET ENTRY): what the installed Secret holds, or else something new. */}}
{{- define "saltern.keptOrRandom" -}}
{{- $kept := lookup "v1" "Secret" (first .).Release.Namespace (index . 1) | dig "data" (last .) "" -}}
{{- $kept | b64dec | default (randAlphaNum 40) -}}
{{- end }}

{{/* (list VARIABLE SECRET ENTRY) */}}
{{- define "saltern.secretEnv" -}}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ last . | quote }}}
{{- end }}

{{- define "saltern.podSecurity" -}}
securityContext: {{ toJson .Values.podSecurityContext }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
{{- range . }}
  - name: {{ quote . }}
{{- end }}
{{- end }}
{{- end }}

{{/* Of `head`, `worker` or `redis`. */}}
{{- define "saltern.placement" -}}
{{- range $key, $value := pick . "nodeSelector" "tolerations" "affinity" "runtimeClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* What the schema cannot say. */}}
{{- define "saltern.check" -}}
{{- $tenants := .Values.config.tenants | default list -}}
{{- if and $tenants (not .Values.secrets.apiKeys) -}}
{{- fail "config.tenants needs secrets.apiKeys, the Secret that holds their keys" -}}
{{- end -}}
{{- if gt (int .Values.autoscaling.minReplicas) (int .Values.autoscaling.maxReplicas) -}}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" -}}
{{- end -}}
{{- if and (eq (.Values.config.backend | default "") "cuda") (not .Values.worker.gpu) -}}
{{- fail "config.backend is cuda, and worker.gpu is false" -}}
{{- end -}}
{{- if and (ne (include "saltern.ranks" .) "1") (.Values.config.kv_cache | default dict).connector -}}
{{- fail "config.kv_cache.connector needs a tensor_parallel_size and a context_parallel_size of 1" -}}
{{- end -}}
{{- end }}
