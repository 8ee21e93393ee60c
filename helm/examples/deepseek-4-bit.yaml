# DeepSeek-R1 with 4-bit weights on four GPUs, which share out each sequence's KV.
# Run only with a tiny model of this architecture: the memory and CPU figures are estimates.
model:
  name: /models/DeepSeek-R1-0528-quantized.w4a16
  servedName: deepseek-ai/DeepSeek-R1
  volume:
    persistentVolumeClaim: {claimName: models, readOnly: true}

workers:
  gpus: 4
  options:
    tensor-parallel-size: 4
    decode-context-parallel-size: 4
    cpu-cache-size: 16GiB  # for each rank
  resources:
    requests: {cpu: "16", memory: 128Gi}
    limits: {memory: 128Gi}
  sharedMemory: 8Gi
