# One server, with no replica and no backup.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: berth-postgres
  namespace: berth
spec:
  serviceName: berth-postgres
  selector:
    matchLabels: { app.kubernetes.io/name: berth-postgres }
  template:
    metadata:
      labels: { app.kubernetes.io/name: berth-postgres }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 70
        runAsGroup: 70
        fsGroup: 70
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: postgres
          image: postgres:17-alpine
          env:
            - { name: PGDATA, value: /var/lib/postgresql/data/cluster }
            - { name: POSTGRES_USER, value: berth }
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: { name: berth-database, key: password }
          ports:
            - { name: postgres, containerPort: 5432 }
          readinessProbe:
            exec:
              command: [pg_isready, --host=127.0.0.1, --username=berth]
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /var/lib/postgresql/data }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 10Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: berth-postgres
  namespace: berth
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: berth-postgres }
  ports:
    - { name: postgres, port: 5432, targetPort: postgres }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth-postgres
  namespace: berth
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: berth-postgres }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: berth }
      ports: [{ port: postgres }]
