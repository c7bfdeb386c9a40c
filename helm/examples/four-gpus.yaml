# A model that fits no single GPU: each replica is one pod with four of 80 GB.
config:
  model: Qwen/Qwen2.5-72B-Instruct
  tensor_parallel_size: 4
  kv_cache:
    host_cache_size: 128GiB

worker:
  resources:
    requests: {cpu: "16", memory: 192Gi}
    limits: {memory: 192Gi}
  sharedMemory: 16Gi  # Ray's object store may take nine tenths. The rest is for NCCL.
