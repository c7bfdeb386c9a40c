# No single pod is fatal. It takes two GPUs of 24 GB or more, a third for updates, and a default storage class.
config:
  model: Qwen/Qwen3-4B
  replicas: 2
  ingress_replicas: 2

maxSurgePercent: 50

faultTolerance:
  enabled: true
