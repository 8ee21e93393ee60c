# Both roles in each one-GPU pod. No KV moves at a hand-off, and one Deployment scales.
model:
  name: Qwen/Qwen3-8B

colocated:
  enabled: true
  replicas: 2
  options: {cpu-cache-size: 16GiB}
