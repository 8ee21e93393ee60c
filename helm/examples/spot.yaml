# Both roles on spot GPUs, each scaled by its own load. The node labels are GKE's.
# It needs the Prometheus Operator, prometheus-adapter, two claims that many nodes can mount, and two Secrets.
model:
  # On a volume, so that a replacement does not begin with a download.
  name: /models/Qwen3-8B
  servedName: Qwen/Qwen3-8B
  volume:
    persistentVolumeClaim: {claimName: models, readOnly: true}

apiKeySecret:
  name: kvrelay-api-key

router:
  # Long enough to find new nodes after all are reclaimed at once.
  options: {recovery-timeout: 900}

workers:
  options: {cpu-cache-size: 32GiB}
  resources:
    requests: {cpu: "8", memory: 48Gi}
    limits: {memory: 48Gi}
  nodeSelector:
    cloud.google.com/gke-spot: "true"
  tolerations:
    - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
  compileCache:
    persistentVolumeClaim: {claimName: kvrelay-compiled}
  autoscaling: {enabled: true, minReplicas: 2}

prefill:
  autoscaling: {maxReplicas: 8}

decode:
  # Low enough that the others have room for a reclaimed worker's sequences.
  autoscaling: {minReplicas: 3, maxReplicas: 24, kvUsage: 0.6}

ingress:
  enabled: true
  className: nginx
  host: llm.example.com
  tlsSecret: llm-example-com

monitoring:
  serviceMonitor: {enabled: true}
  alerts: {enabled: true}
  dashboard: {enabled: true}
