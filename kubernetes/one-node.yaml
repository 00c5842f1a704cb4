# Daemons that each fit in one node. docs/deploy.md says what they need, and what to change for
# other devices.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stepring
spec:
  replicas: 2
  # One at a time, and with no spare device. Its requests move to the other.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {app: stepring}
  template:
    metadata:
      labels: {app: stepring}
    spec:
      # Above --drain-timeout, and the time that workers take to end.
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        supplementalGroups: [1000]  # Ascend: the group that owns the node's /dev/davinci*
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: daemon
          image: stepring
          args:
            - serve
            - --model=/models/current
            - --model-name=default
            - --weights-dir=/models
            - --device=npu  # or cuda, or cpu
            - --listen=0.0.0.0:7650
            - --metrics-listen=0.0.0.0:7651
            - --drain-timeout=30
          # Variables, so that the probes and `kubectl exec` have them too.
          env:
            - {name: STEPRING_TLS_CERT, value: /etc/stepring/tls/tls.crt}
            - {name: STEPRING_TLS_KEY, value: /etc/stepring/tls/tls.key}
            - {name: STEPRING_TLS_CA, value: /etc/stepring/tls/ca.crt}
          ports:
            - {name: grpc, containerPort: 7650}
            - {name: metrics, containerPort: 7651}
          resources:
            # The host's memory also holds adapters, swap space, and the old weights in an update.
            requests: {cpu: "4", memory: 32Gi}
            limits:
              huawei.com/Ascend910: 1  # or nvidia.com/gpu
          # Kubernetes' own gRPC probes cannot show a certificate. The daemon is live while it loads
          # or recovers, and has its own deadlines for both.
          startupProbe:
            exec: {command: [stepring, health, --live]}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 24
          livenessProbe:
            exec: {command: [stepring, health, --live]}
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            exec: {command: [stepring, health, --any-group]}
            periodSeconds: 10
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: tls, mountPath: /etc/stepring/tls, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: stepring-models, readOnly: true}
        - name: tls
          secret: {secretName: stepring-daemon-tls, defaultMode: 0440}
        # For NCCL and HCCL. A container's own has 64 MiB.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
---
# The gateways' name for all daemons. They judge readiness themselves, and wait out a recovery.
apiVersion: v1
kind: Service
metadata:
  name: stepring
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: stepring}
  ports:
    - {name: grpc, port: 7650}
    - {name: metrics, port: 7651}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: stepring
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: stepring}
---
# Those two ports need a certificate. The ports of collectives have no protection but this.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: stepring
spec:
  podSelector:
    matchLabels: {app: stepring}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 7650}, {port: 7651}]
