# A minimal InferencePool CRD, with only the fields that the chart writes and the router reads.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: inferencepools.inference.networking.k8s.io
  annotations:
    # The API server asks this of every CRD in a k8s.io group.
    api-approved.kubernetes.io: unapproved, for tests only
spec:
  group: inference.networking.k8s.io
  scope: Namespaced
  names: {kind: InferencePool, plural: inferencepools}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [selector, targetPorts, endpointPickerRef]
              properties:
                selector:
                  type: object
                  required: [matchLabels]
                  properties:
                    matchLabels:
                      type: object
                      minProperties: 1
                      additionalProperties: {type: string}
                targetPorts:
                  type: array
                  minItems: 1
                  maxItems: 8
                  items:
                    type: object
                    required: [number]
                    properties:
                      number: {type: integer, minimum: 1, maximum: 65535}
                endpointPickerRef:
                  type: object
                  required: [name, port]
                  properties:
                    name: {type: string}
                    port:
                      type: object
                      required: [number]
                      properties:
                        number: {type: integer, minimum: 1, maximum: 65535}
                    failureMode: {type: string, enum: [FailClose, FailOpen]}
