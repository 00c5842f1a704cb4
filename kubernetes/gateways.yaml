# Two gateways in front of the daemons of one-node.yaml or multi-node.yaml. See docs/deploy.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stepring-gateway
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {app: stepring-gateway}
  template:
    metadata:
      labels: {app: stepring-gateway}
    spec:
      # Above --drain-delay, --drain-timeout and 5 s together.
      terminationGracePeriodSeconds: 320
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: stepring-gateway}
      containers:
        - name: gateway
          image: stepring
          args:
            - gateway
            - --target=dns:stepring:7650
            - --listen=0.0.0.0:8443
            - --https-cert=/etc/stepring/https/tls.crt
            - --https-key=/etc/stepring/https/tls.key
            # Connections still come until every node has heard that this pod is ending.
            - --drain-delay=5
            - --drain-timeout=300
          env:
            - {name: STEPRING_TLS_CERT, value: /etc/stepring/tls/tls.crt}
            - {name: STEPRING_TLS_KEY, value: /etc/stepring/tls/tls.key}
            - {name: STEPRING_TLS_CA, value: /etc/stepring/tls/ca.crt}
            - name: STEPRING_API_KEY
              valueFrom:
                secretKeyRef: {name: stepring-api-key, key: key}
          ports:
            - {name: https, containerPort: 8443}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          startupProbe:
            httpGet: {path: /live, port: https, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /live, port: https, scheme: HTTPS}
            periodSeconds: 10
            timeoutSeconds: 5
          # It stays in the Service for a minute without a daemon, since requests wait out a recovery.
          readinessProbe:
            httpGet: {path: /health, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 12
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /etc/stepring/tls, readOnly: true}
            - {name: https, mountPath: /etc/stepring/https, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: stepring-gateway-tls, defaultMode: 0440}
        - name: https
          secret: {secretName: stepring-https, defaultMode: 0440}
---
apiVersion: v1
kind: Service
metadata:
  name: stepring-gateway
spec:
  selector: {app: stepring-gateway}
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: stepring-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: stepring-gateway}
