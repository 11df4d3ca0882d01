# The Docker engines that run the sandboxes. They are a separate workload, so that upgrading
# Berth restarts no container. They are privileged: read docs/operations/kubernetes.md first.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: berth-engine
  namespace: berth-engine
spec:
  serviceName: berth-engine
  podManagementPolicy: Parallel
  # Replacing an engine ends its shells, so you choose the moment: drain it, then delete the pod.
  updateStrategy: { type: OnDelete }
  selector:
    matchLabels: { app.kubernetes.io/name: berth-engine }
  template:
    metadata:
      labels: { app.kubernetes.io/name: berth-engine }
      annotations: { cluster-autoscaler.kubernetes.io/safe-to-evict: "false" }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: berth-engine }
      containers:
        - name: dockerd
          image: docker:28-dind
          args:
            - dockerd
            - --host=unix:///var/run/docker.sock
            - --host=tcp://0.0.0.0:2376
            # A sandbox on a Docker network (--open-network) can reach this port despite network policies.
            - --tlsverify
            - --tlscacert=/etc/engine/ca.crt
            - --tlscert=/etc/engine/tls.crt
            - --tlskey=/etc/engine/tls.key
            # Keeps sandboxes and builds on a Docker network from reaching each other.
            - --icc=false
            # Small enough for any overlay network's MTU.
            - --mtu=1280
          ports:
            - { name: docker, containerPort: 2376 }
          readinessProbe:
            exec:
              command: [docker, --host=unix:///var/run/docker.sock, version]
            timeoutSeconds: 5
          resources:
            requests: { cpu: "4", memory: 24Gi }
            limits: { memory: 24Gi }
          securityContext:
            privileged: true
          volumeMounts:
            - { name: data, mountPath: /var/lib/docker }
            - { name: tls, mountPath: /etc/engine, readOnly: true }
      volumes:
        - name: tls
          secret: { secretName: berth-engine-tls, defaultMode: 0400 }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 200Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: berth-engine
  namespace: berth-engine
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: berth-engine }
  ports:
    - { name: docker, port: 2376, targetPort: docker }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth-engine
  namespace: berth-engine
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: berth-engine }
