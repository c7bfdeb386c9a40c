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
  # Nothing is saved: the replicas rebuild the index in an empty Redis.
  redis.conf: {{ printf "requirepass %s\nsave \"\"\n" $password | b64enc }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels:
    {{- include "saltern.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "saltern.selector" . | nindent 4 }}
    app.kubernetes.io/component: redis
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
    type: Recreate  # Two at once would be two indexes.
  selector:
    matchLabels:
      {{- include "saltern.selector" . | nindent 6 }}
      app.kubernetes.io/component: redis
  template:
    metadata:
      labels:
        {{- include "saltern.selector" . | nindent 8 }}
        app.kubernetes.io/component: redis
    spec:
      automountServiceAccountToken: false
      {{- include "saltern.podSecurity" . | nindent 6 }}
      {{- include "saltern.placement" .Values.redis | indent 6 }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          command: [redis-server, /etc/redis/redis.conf]
          securityContext: {{ merge (dict "readOnlyRootFilesystem" true) .Values.securityContext | toJson }}
          resources: {{ toJson .Values.redis.resources }}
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
      volumes:
        - name: settings
          secret:
            secretName: {{ $name }}
            items:
              - {key: redis.conf, path: redis.conf}
{{- end }}
