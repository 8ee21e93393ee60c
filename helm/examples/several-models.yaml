# Two models behind the same routers, and a new version of the first that gets one conversation in twenty.
model:
  name: /models/chat-march
  servedName: chat
  trafficWeight: 95
  volume:
    persistentVolumeClaim: {claimName: models, readOnly: true}

decode:
  replicas: 4

extraModels:
  april:
    name: /models/chat-april
    servedName: chat
    trafficWeight: 5
    decode: {replicas: 1}
  small:
    name: HuggingFaceTB/SmolLM3-3B
    maxLength: 16K
    colocated: {enabled: true}
