# Three replicas on a PostgreSQL of yours. Set the image, then:
#
#   kubectl create secret generic a2ad --from-file=keys.toml --from-literal=store=postgresql://...
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: a2ad
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: a2ad}
  template:
    metadata:
      labels: {app: a2ad}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      automountServiceAccountToken: false
      # Longer than the drain delay and the grace period together.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: a2ad}
      containers:
        - name: a2ad
          image: a2ad:0.2.0
          env:
            - name: A2AD_STORE
              valueFrom:
                secretKeyRef: {name: a2ad, key: store}
            - {name: A2AD_API_KEYS, value: /etc/a2ad/keys.toml}
            - {name: A2AD_METRICS_PORT, value: "9090"}
            # Time for proxies to learn that the pod is going.
            - {name: A2AD_DRAIN_DELAY, value: "5"}
            - {name: A2AD_GRACE, value: "25"}
            # Half a MiB for each, beside 1 GiB for the server and its large calls. Add replicas
            # when a2ad_running_tasks averages 700.
            - {name: A2AD_MAX_RUNNING, value: "1000"}
            - {name: A2AD_MAX_STREAMS, value: "1000"}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
            - {name: http-metrics, containerPort: 9090}
          startupProbe:
            grpc: {port: 50051, service: liveness}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            grpc: {port: 50051}
            periodSeconds: 2
            timeoutSeconds: 2
          # Patient, because a skill that blocks the event loop also delays this answer.
          livenessProbe:
            grpc: {port: 50051, service: liveness}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 9
          resources:
            # The same in both, since a node that runs short evicts pods that are over their request.
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /etc/a2ad, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: keys
          secret:
            secretName: a2ad
            defaultMode: 0440
            items: [{key: keys.toml, path: keys.toml}]
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: a2ad
spec:
  selector: {app: a2ad}
  # A mesh reads the protocol from these names, and then balances each call, not each connection.
  ports:
    - {name: http, appProtocol: http, port: 8000, targetPort: http}
    - {name: grpc, appProtocol: grpc, port: 50051, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: a2ad
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: a2ad}
