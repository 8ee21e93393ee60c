# One pool of workers that KEDA sizes, and in which the routers form the tiers that the load needs.
# It needs KEDA and the Prometheus Operator. A new pod takes the weights from a ready one, if that is faster.
model:
  name: Qwen/Qwen3-8B

roles: auto

router:
  options: {slo-ttft: 2000, slo-tpot: 40}

colocated:
  enabled: true
  autoscaling: {enabled: true, minReplicas: 2, maxReplicas: 32}

keda:
  enabled: true
  prometheusUrl: http://prometheus-operated.monitoring.svc:9090

monitoring:
  serviceMonitor: {enabled: true}
