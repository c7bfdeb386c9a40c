# Two replicas of the default model, without a GPU. The Dockerfile's header shows how to build this tag.
image:
  tag: 0.1.0-cpu

config:
  replicas: 2
  kv_cache:
    max_tokens: 16384

worker:
  gpu: false
  sharedMemory: 1Gi
  resources:
    requests: {cpu: "2", memory: 6Gi}
    limits: {cpu: "2", memory: 6Gi}  # The engine starts as many threads as this limit allows.
