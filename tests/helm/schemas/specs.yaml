# The schemas of `spec` for two kinds that no package has, cut down to the fields that the chart sets.

# After api/leaderworkerset/v1/leaderworkerset_types.go in kubernetes-sigs/lws.
LeaderWorkerSet:
  type: object
  required: [leaderWorkerTemplate]
  properties:
    replicas: {type: integer, minimum: 0, maximum: 1000000}
    startupPolicy: {type: string, enum: [LeaderCreated, LeaderReady]}
    rolloutStrategy:
      type: object
      properties:
        type: {type: string, enum: [RollingUpdate]}
        rollingUpdateConfiguration:
          type: object
          properties:
            maxSurge: {x-kubernetes-int-or-string: true}
            maxUnavailable: {x-kubernetes-int-or-string: true}
    leaderWorkerTemplate:
      type: object
      required: [workerTemplate]
      properties:
        size: {type: integer}
        restartPolicy: {type: string, enum: [Default, RecreateGroupOnPodRestart, RecreateGroupAfterStart, None]}
        # Kubernetes' own pod templates, which a test gives to the API server as such.
        leaderTemplate: {type: object, x-kubernetes-preserve-unknown-fields: true}
        workerTemplate: {type: object, x-kubernetes-preserve-unknown-fields: true}

# After config/crd/bases/inference.networking.k8s.io_inferencepools.yaml in kubernetes-sigs/gateway-api-inference-extension.
InferencePool:
  type: object
  required: [endpointPickerRef, selector, targetPorts]
  properties:
    selector:
      type: object
      required: [matchLabels]
      properties:
        matchLabels: {type: object, minProperties: 1, additionalProperties: {type: string, maxLength: 63}}
    targetPorts:
      type: array
      minItems: 1
      maxItems: 8
      items: &port
        type: object
        required: [number]
        properties:
          number: {type: integer, minimum: 1, maximum: 65535}
    endpointPickerRef:
      type: object
      required: [name, port]  # the port only for a Service, which is the default kind
      properties:
        name: {type: string, minLength: 1, maxLength: 253}
        port: *port
        failureMode: {type: string, enum: [FailOpen, FailClose]}
