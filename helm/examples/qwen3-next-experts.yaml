# Qwen3-Next on eight GPUs: two replicas of attention on four each, and the experts over all eight.
# Run only with a tiny model of this architecture: the memory and CPU figures are estimates.
model:
  name: /models/Qwen3-Next-80B-A3B-Instruct
  servedName: Qwen/Qwen3-Next-80B-A3B-Instruct
  volume:
    persistentVolumeClaim: {claimName: models, readOnly: true}

workers:
  gpus: 8
  options:
    tensor-parallel-size: 4
    data-parallel-size: 2
    enable-expert-parallel: true
    cpu-cache-size: 16GiB  # for each rank
  resources:
    requests: {cpu: "32", memory: 256Gi}
    limits: {memory: 256Gi}
  sharedMemory: 16Gi
