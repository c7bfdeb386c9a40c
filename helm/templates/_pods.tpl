{{/* The pod templates hold no chart version and no count: a change to them replaces the whole Ray cluster. */}}

{{- define "saltern.rayEnv" -}}
- {name: RAY_USAGE_STATS_ENABLED, value: "0"}
- {name: RAY_worker_niceness, value: "0"}
- {name: HF_HOME, value: /var/lib/saltern/models}
{{ include "saltern.secretEnv" (list "SALTERN_REDIS_URL" (include "saltern.redisSecret" .) "url") }}
{{- with .Values.secrets.hubToken }}
{{ include "saltern.secretEnv" (list "HF_TOKEN" . "token") }}
{{- end }}
{{- with .Values.env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "saltern.rayContainer" -}}
image: {{ include "saltern.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {{ toJson .Values.securityContext }}
startupProbe:
  httpGet: {path: /api/local_raylet_healthz, port: 52365}
  periodSeconds: 5
  failureThreshold: 120
livenessProbe:
  httpGet: {path: /api/local_raylet_healthz, port: 52365}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 12
{{- end }}

{{- define "saltern.rayMounts" -}}
- {name: models, mountPath: /var/lib/saltern/models}
- {name: shared-memory, mountPath: /dev/shm}
- {name: ray-logs, mountPath: /tmp/ray}
{{- end }}

{{/* (list . SHARED_MEMORY) */}}
{{- define "saltern.rayVolumes" -}}
- name: models
  {{- with (first .).Values.modelCache.existingClaim }}
  persistentVolumeClaim: {claimName: {{ quote . }}}
  {{- else }}
  emptyDir: {}
  {{- end }}
- name: shared-memory
  emptyDir: {medium: Memory, sizeLimit: {{ last . }}}
- name: ray-logs
  emptyDir: {}
{{- end }}

{{/* Ray's own choice is a third of the pod's memory. This is nine tenths of a size in Gi or Mi. */}}
{{- define "saltern.objectStoreBytes" -}}
{{- div (mul (regexFind "^[0-9]+" . | atoi) (hasSuffix "Gi" . | ternary 1024 1) 1048576 9) 10 | quote -}}
{{- end }}

{{- define "saltern.headPod" -}}
metadata:
  labels:
    {{- include "saltern.selector" . | nindent 4 }}
    app.kubernetes.io/component: head
  annotations: {{ toJson .Values.head.annotations }}
spec:
  {{- include "saltern.podSecurity" . | nindent 2 }}
  {{- include "saltern.placement" .Values.head | indent 2 }}
  containers:
    - name: ray-head
      {{- include "saltern.rayContainer" . | nindent 6 }}
      readinessProbe:
        httpGet: {path: /api/gcs_healthz, port: 8265}
        periodSeconds: 5
        timeoutSeconds: 5
      ports:
        - {name: gcs-server, containerPort: 6379}
        - {name: dashboard, containerPort: 8265}
        - {name: serve, containerPort: 8000}
      resources: {{ toJson .Values.head.resources }}
      env:
        - {name: NVIDIA_VISIBLE_DEVICES, value: void}
        {{- include "saltern.secretEnv" (list "SALTERN_ADMIN_KEY" (include "saltern.adminSecret" .) "admin-key") | nindent 8 }}
        {{- range .Values.config.tenants }}
        {{- include "saltern.secretEnv" (list .api_key_env $.Values.secrets.apiKeys .api_key_env) | nindent 8 }}
        {{- end }}
        {{- include "saltern.rayEnv" . | nindent 8 }}
      volumeMounts:
        {{- include "saltern.rayMounts" . | nindent 8 }}
  volumes:
    {{- include "saltern.rayVolumes" (list . .Values.head.sharedMemory) | nindent 4 }}
{{- end }}

{{- define "saltern.workerPod" -}}
{{- $worker := deepCopy .Values.worker -}}
{{- if $worker.gpu -}}
{{- $_ := mergeOverwrite $worker (dict "resources" (dict "limits" (dict "nvidia.com/gpu" (include "saltern.ranks" . | atoi)))) -}}
{{- $taint := dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule" -}}
{{- $_ = set $worker "tolerations" (append $worker.tolerations $taint) -}}
{{- end -}}
{{- $diskPath := include "saltern.diskPath" . -}}
metadata:
  labels:
    {{- include "saltern.selector" . | nindent 4 }}
    app.kubernetes.io/component: worker
  annotations: {{ toJson $worker.annotations }}
spec:
  automountServiceAccountToken: false
  {{- include "saltern.podSecurity" . | nindent 2 }}
  {{- include "saltern.placement" $worker | indent 2 }}
  containers:
    - name: ray-worker
      {{- include "saltern.rayContainer" . | nindent 6 }}
      # The Service sends requests to every ready pod, so a pod is ready once Serve's proxy runs on it.
      readinessProbe:
        httpGet: {path: /-/healthz, port: 8000}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 2
      ports:
        - {name: serve, containerPort: 8000}
      resources: {{ toJson $worker.resources }}
      env:
        {{- include "saltern.rayEnv" . | nindent 8 }}
      volumeMounts:
        {{- include "saltern.rayMounts" . | nindent 8 }}
        {{- with $diskPath }}
        - {name: pages, mountPath: {{ quote . }}}
        {{- end }}
  volumes:
    {{- include "saltern.rayVolumes" (list . $worker.sharedMemory) | nindent 4 }}
    {{- if $diskPath }}
    - name: pages
      {{- with .Values.diskTier }}
      {{- if .storageClassName }}
      ephemeral:
        volumeClaimTemplate:
          spec:
            accessModes: [ReadWriteOnce]
            storageClassName: {{ quote .storageClassName }}
            resources:
              requests: {storage: {{ .size }}}
      {{- else }}
      emptyDir: {sizeLimit: {{ .size }}}
      {{- end }}
      {{- end }}
    {{- end }}
{{- end }}
