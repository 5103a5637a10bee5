apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: edge
spec:
  annotations:
    prometheus.kserve.io/port: "8002"
    prometheus.kserve.io/path: /metrics
  # Chosen only by `runtime: edge`, so that it takes no model away from a runtime that is already there.
  supportedModelFormats:
    - {name: onnx, version: "1", autoSelect: false}
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: edge:cpu
      args:
        - serve
        - --model-repository=/mnt/models
        - --http-port=8080
        - --grpc-port=9000
        - --log-format=json
        # As with KServe's own runtimes, the gateway decides who may call. EDGE_API_KEY adds a key all the same.
        - --require-api-key=false
        # Within the 30 s that a pod is given by default.
        - --shutdown-delay-secs=5
        - --exit-timeout-secs=25
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 2
      resources:
        requests: {cpu: "1", memory: 2Gi}
        limits: {cpu: "1", memory: 2Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      # For an oci:// model KServe runs this container as user 1010, who cannot write to the image's own folder.
      volumeMounts:
        - {name: edge-state, mountPath: /var/lib/edge}
  volumes:
    - {name: edge-state, emptyDir: {}}
