apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: berth-sandbox
  namespace: berth
spec:
  serviceName: berth-sandbox
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: berth-sandbox }
  template:
    metadata:
      labels: { app.kubernetes.io/name: berth-sandbox }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "7431" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 10
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      affinity:
        # Every command goes from this pod to its engine, so prefer the engine's node.
        podAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                namespaces: [berth-engine]
                labelSelector:
                  matchLabels: { app.kubernetes.io/name: berth-engine }
                matchLabelKeys: [apps.kubernetes.io/pod-index]
      containers:
        - name: berth-sandbox
          image: berth-sandbox:0.1.0
          args:
            - serve
            - --listen=0.0.0.0:7421
            - --monitor-listen=0.0.0.0:7431
            - --shutdown-timeout=5s
            - --instance=$(POD_NAME)
            - --data-dir=/var/lib/berth/sandbox
            - --tls-cert=/etc/berth/tls/tls.crt
            - --tls-key=/etc/berth/tls/tls.key
          envFrom:
            - configMapRef: { name: berth-sandbox }
            # AWS_* variables. Not needed where the pod has an identity of its own.
            - secretRef: { name: berth-s3, optional: true }
          env:
            # Named here so that the pod does not start without it. Each replica would otherwise keep
            # checkpoints on its own volume, where other replicas could not restore them.
            - name: BERTH_SNAPSHOT_STORE
              valueFrom:
                configMapKeyRef: { name: berth-sandbox, key: BERTH_SNAPSHOT_STORE }
            - name: POD_NAME
              valueFrom:
                fieldRef: { fieldPath: metadata.name }
            - name: POD_INDEX
              valueFrom:
                fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" }
            - name: DOCKER_HOST
              value: tcp://berth-engine-$(POD_INDEX).berth-engine.berth-engine.svc:2376
            - name: DOCKER_TLS_VERIFY
              value: "1"
            - name: DOCKER_CERT_PATH
              value: /etc/berth/engine
            - name: BERTH_TOKEN
              valueFrom:
                secretKeyRef: { name: berth-sandbox-token, key: token }
          ports:
            - { name: grpc, containerPort: 7421 }
            - { name: monitor, containerPort: 7431 }
          startupProbe:
            grpc: { port: 7431, service: liveness }
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            grpc: { port: 7431 }
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc: { port: 7431, service: liveness }
            timeoutSeconds: 5
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/berth }
            - { name: tls, mountPath: /etc/berth/tls, readOnly: true }
            - { name: engine, mountPath: /etc/berth/engine, readOnly: true }
      volumes:
        - name: tls
          secret: { secretName: berth-sandbox-tls, defaultMode: 0440 }
        - name: engine
          secret:
            secretName: berth-engine-client
            defaultMode: 0440
            items:
              - { key: ca.crt, path: ca.pem }
              - { key: tls.crt, path: cert.pem }
              - { key: tls.key, path: key.pem }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 10Gi }
---
# The orchestrator finds every replica through this name.
apiVersion: v1
kind: Service
metadata:
  name: berth-sandbox
  namespace: berth
spec:
  clusterIP: None
  # The orchestrator checks each replica's health itself, so keep one that missed a probe in DNS.
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: berth-sandbox }
  ports:
    - { name: grpc, port: 7421, targetPort: grpc }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth-sandbox
  namespace: berth
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: berth-sandbox }
