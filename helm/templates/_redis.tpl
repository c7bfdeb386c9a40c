{{/* A Redis's Service and Deployment. Its redis.conf is in the Secret of the same name. */}}
{{- define "saltern.redis" -}}
{{- $name := .name }}{{ $component := .component }}{{ $resources := .resources }}{{ $claim := .claim -}}
{{- with .root -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels:
    {{- include "saltern.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "saltern.selector" . | nindent 4 }}
    app.kubernetes.io/component: {{ $component }}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels:
    {{- include "saltern.labels" . | nindent 4 }}
spec:
  replicas: 1
  strategy:
    type: Recreate  # Two at once would each take some of the writes.
  selector:
    matchLabels:
      {{- include "saltern.selector" . | nindent 6 }}
      app.kubernetes.io/component: {{ $component }}
  template:
    metadata:
      labels:
        {{- include "saltern.selector" . | nindent 8 }}
        app.kubernetes.io/component: {{ $component }}
    spec:
      automountServiceAccountToken: false
      {{- include "saltern.podSecurity" . | nindent 6 }}
      {{- include "saltern.placement" .Values.redis | indent 6 }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          command: [redis-server, /etc/redis/redis.conf]
          securityContext: {{ merge (dict "readOnlyRootFilesystem" true) .Values.securityContext | toJson }}
          resources: {{ toJson $resources }}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: redis}
            initialDelaySeconds: 10
          volumeMounts:
            - {name: settings, mountPath: /etc/redis, readOnly: true}
            {{- if $claim }}
            - {name: data, mountPath: /data}
            {{- end }}
      volumes:
        - name: settings
          secret:
            secretName: {{ $name }}
            items:
              - {key: redis.conf, path: redis.conf}
        {{- if $claim }}
        - name: data
          persistentVolumeClaim: {claimName: {{ $claim }}}
        {{- end }}
{{- end }}
{{- end }}
