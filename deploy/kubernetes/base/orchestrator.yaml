apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth
  namespace: berth
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: berth }
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  template:
    metadata:
      labels: { app.kubernetes.io/name: berth }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "7430" }
    spec:
      automountServiceAccountToken: false
      # Kubernetes would add BERTH_* variables of its own, named after the Services.
      enableServiceLinks: false
      # The preStop sleep, plus --shutdown-timeout, plus a margin.
      terminationGracePeriodSeconds: 15
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: berth }
      containers:
        - name: berth
          image: berth:0.1.0
          args:
            - serve
            - --listen=0.0.0.0:7420
            - --monitor-listen=0.0.0.0:7430
            - --shutdown-timeout=5s
            - --require-keys
            - --tls-cert=/etc/berth/tls/tls.crt
            - --tls-key=/etc/berth/tls/tls.key
          envFrom:
            - configMapRef: { name: berth }
            - secretRef: { name: berth-model }
          # As variables, these also reach `berth doctor` and `berth keys` under `kubectl exec`.
          env:
            - name: BERTH_DATABASE
              valueFrom:
                secretKeyRef: { name: berth-database, key: url }
            - name: BERTH_VAULT_KEY
              valueFrom:
                secretKeyRef: { name: berth-vault-key, key: key }
            - name: BERTH_SANDBOX
              value: https://berth-sandbox.berth.svc:7421
            - name: BERTH_SANDBOX_CA
              value: /etc/berth/sandbox/ca.crt
            - name: BERTH_SANDBOX_TOKEN
              valueFrom:
                secretKeyRef: { name: berth-sandbox-token, key: token }
          ports:
            - { name: grpc, containerPort: 7420 }
            - { name: monitor, containerPort: 7430 }
          startupProbe:
            grpc: { port: 7430, service: liveness }
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            grpc: { port: 7430 }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc: { port: 7430, service: liveness }
            timeoutSeconds: 5
          lifecycle:
            # Lets the Service stop sending new connections before the port closes.
            preStop:
              sleep: { seconds: 5 }
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tls, mountPath: /etc/berth/tls, readOnly: true }
            - { name: sandbox-ca, mountPath: /etc/berth/sandbox, readOnly: true }
      volumes:
        - name: tls
          secret: { secretName: berth-tls, defaultMode: 0440 }
        - name: sandbox-ca
          secret:
            secretName: berth-sandbox-tls
            items: [{ key: ca.crt, path: ca.crt }]
---
apiVersion: v1
kind: Service
metadata:
  name: berth
  namespace: berth
spec:
  selector: { app.kubernetes.io/name: berth }
  ports:
    - { name: grpc, port: 7420, targetPort: grpc }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth
  namespace: berth
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: berth }
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: berth
  namespace: berth
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: berth }
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: { type: Utilization, averageUtilization: 70 }
