{{- include "saltern.check" . -}}
{{- $least := include "saltern.minReplicas" . -}}
{{- $most := include "saltern.maxReplicas" . -}}
{{- $surge := div (add (mul $most .Values.maxSurgePercent) 99) 100 -}}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ include "saltern.name" . }}
  labels:
    {{- include "saltern.labels" . | nindent 4 }}
spec:
  # KubeRay makes this Service, and points it at the new Ray cluster when it replaces one.
  serveService:
    metadata:
      name: {{ include "saltern.name" . }}
      annotations: {{ toJson .Values.service.annotations }}
    spec:
      type: {{ .Values.service.type }}
      ports:
        - {name: serve, port: 8000}
  serveConfigV2: |
    {{- include "saltern.serveConfig" . | nindent 4 }}
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    # Also with a fixed count: it is what adds and removes pods when the count changes.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 60
      securityContext: {{ toJson .Values.securityContext }}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
        object-store-memory: {{ include "saltern.objectStoreBytes" .Values.head.sharedMemory }}
      template:
        {{- include "saltern.headPod" . | nindent 8 }}
    workerGroupSpecs:
      - groupName: replicas
        replicas: {{ $least }}
        minReplicas: {{ $least }}
        maxReplicas: {{ add $most $surge }}
        rayStartParams:
          num-cpus: {{ include "saltern.ranks" . | quote }}  # Room for one replica, which uses all of the pod's processors.
          object-store-memory: {{ include "saltern.objectStoreBytes" .Values.worker.sharedMemory }}
        template:
          {{- include "saltern.workerPod" . | nindent 10 }}
