# GLM-5.1 in FP8 on eight GPUs, drafting three tokens a step with its MTP layer.
# Run only with a tiny model of this architecture: the memory and CPU figures are estimates.
model:
  name: /models/GLM-5.1-FP8
  servedName: zai-org/GLM-5.1-FP8
  volume:
    persistentVolumeClaim: {claimName: models, readOnly: true}

workers:
  gpus: 8
  options:
    tensor-parallel-size: 8
    speculate: "mtp:3"
    cpu-cache-size: 48GiB  # for each rank
  resources:
    requests: {cpu: "32", memory: 512Gi}
    limits: {memory: 512Gi}
  sharedMemory: 16Gi
