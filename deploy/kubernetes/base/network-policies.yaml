# Each workload admits only its callers. Egress is limited where users' code runs; the services'
# own egress (database, models, S3, collector) depends on your network and is left open.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth
  namespace: berth
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: berth }
  policyTypes: [Ingress]
  ingress:
    # From anywhere, since every call needs an API key.
    - ports: [{ port: grpc }]
    - from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }
      ports: [{ port: monitor }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth-sandbox
  namespace: berth
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: berth-sandbox }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: berth }
      ports: [{ port: grpc }]
    - from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: monitoring }
      ports: [{ port: monitor }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth-engine
  namespace: berth-engine
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: berth }
          podSelector:
            matchLabels: { app.kubernetes.io/name: berth-sandbox }
      ports: [{ port: docker }]
  # Image pulls leave from here, as does traffic from sandboxes on a Docker network. Allow DNS and
  # the internet, but not the cluster, your private networks or the cloud's metadata service.
  egress:
    - to:
        - namespaceSelector:
            matchLabels: { kubernetes.io/metadata.name: kube-system }
      ports:
        - { port: 53, protocol: UDP }
        - { port: 53, protocol: TCP }
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
