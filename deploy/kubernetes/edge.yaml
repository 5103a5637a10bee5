apiVersion: apps/v1
kind: Deployment
metadata:
  name: edge
spec:
  # No `replicas`: applying this file again would undo the autoscaler's choice.
  selector:
    matchLabels: {app.kubernetes.io/name: edge}
  progressDeadlineSeconds: 2400
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: edge}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      automountServiceAccountToken: false
      # A Service named edge-http would otherwise set EDGE_HTTP_PORT, which Edge reads as its own setting.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: edge}
      containers:
        - name: edge
          image: edge:cpu
          args:
            - serve
            - --model-repository=/models
            - --log-format=json
            # A pod that is told to stop serves on until every proxy has heard of it, and then drains.
            - --shutdown-delay-secs=10
            - --exit-timeout-secs=40
          env:
            # To serve the whole cluster with no key, set EDGE_REQUIRE_API_KEY to "false" instead, and mount no keys.
            # A file, and not the Secret's value, so that running pods follow a change of keys.
            - {name: EDGE_API_KEY_FILE, value: /etc/edge/keys/api-key}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          # This waits for downloads only. A model has its own startupTimeout, 30 minutes with TensorRT, and until
          # it has loaded the pod is live but not ready.
          startupProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          # /ping passes while Edge is replacing a worker, and fails once that has gone on too long.
          livenessProbe:
            httpGet: {path: /ping, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "2", memory: 4Gi}
            # For a GPU, use the cuda image and add `nvidia.com/gpu: 1`.
            limits: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: keys, mountPath: /etc/edge/keys, readOnly: true}
            - {name: state, mountPath: /var/lib/edge}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: edge-models, readOnly: true}
        - name: keys
          secret: {secretName: edge}
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: edge
spec:
  selector: {app.kubernetes.io/name: edge}
  ports:
    - {name: http, port: 8000, targetPort: http, appProtocol: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: edge
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: edge}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: edge
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: edge}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
    # CPU use says little about a GPU. With a custom metrics adapter, scale by the queue:
    # - type: Pods
    #   pods:
    #     metric: {name: nv_inference_pending_request_count}
    #     target: {type: AverageValue, averageValue: "16"}
