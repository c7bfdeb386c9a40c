# One GPU of 24 GB or more, with a host and a disk tier.
config:
  model: Qwen/Qwen3-4B
  kv_cache:
    host_cache_size: 16GiB
    disk_cache_size: 80GiB
