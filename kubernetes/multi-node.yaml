# One instance over two nodes: pod 0 is the master, and the others are its slaves. Use it in place of
# one-node.yaml. docs/deploy.md says what it needs, and what to change for other devices.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: stepring-nodes
spec:
  replicas: 2  # as --nodes
  serviceName: stepring-nodes
  # No node is ready before all have joined.
  podManagementPolicy: Parallel
  # A master refuses a slave of another release or model, so delete all pods together to update.
  updateStrategy: {type: OnDelete}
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
            - --tp=16
            - --nodes=2
            - --node-rank=$(POD_INDEX)
            - --master=stepring-nodes-0.stepring-nodes:7650
            - --listen=0.0.0.0:7650
            - --metrics-listen=0.0.0.0:7651
            - --drain-timeout=30
          # Variables, so that the probes and `kubectl exec` have them too.
          env:
            - {name: STEPRING_TLS_CERT, value: /etc/stepring/tls/tls.crt}
            - {name: STEPRING_TLS_KEY, value: /etc/stepring/tls/tls.key}
            - {name: STEPRING_TLS_CA, value: /etc/stepring/tls/ca.crt}
            - name: POD_INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
          ports:
            - {name: grpc, containerPort: 7650}
            - {name: metrics, containerPort: 7651}
          resources:
            # The host's memory also holds adapters, swap space, and the old weights in an update.
            requests: {cpu: "32", memory: 256Gi}
            limits:
              huawei.com/Ascend910: 8  # or nvidia.com/gpu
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
            - {name: hccn, mountPath: /etc/hccn.conf, readOnly: true}  # Ascend
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: stepring-models, readOnly: true}
        - name: tls
          secret: {secretName: stepring-daemon-tls, defaultMode: 0440}
        # For NCCL and HCCL. A container's own has 64 MiB.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
        - name: hccn  # Ascend: the addresses of the node's NPUs
          hostPath: {path: /etc/hccn.conf, type: File}
---
# Gives each pod its name, by which the slaves find a master that is not ready yet.
apiVersion: v1
kind: Service
metadata:
  name: stepring-nodes
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: stepring}
  ports:
    - {name: metrics, port: 7651}
---
# The gateways' name for the master. They judge readiness themselves, and wait out a recovery.
apiVersion: v1
kind: Service
metadata:
  name: stepring
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: stepring, apps.kubernetes.io/pod-index: "0"}
  ports:
    - {name: grpc, port: 7650}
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
    - from:
        - podSelector:
            matchLabels: {app: stepring}
