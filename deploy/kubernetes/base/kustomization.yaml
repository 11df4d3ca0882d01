# Berth on PostgreSQL and S3, which you provide.
# docs/operations/kubernetes.md lists the secrets it refers to.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - namespaces.yaml
  - orchestrator.yaml
  - sandbox.yaml
  - engine.yaml
  - network-policies.yaml

labels:
  - pairs:
      app.kubernetes.io/part-of: berth
    includeTemplates: true

# Each engine serves the sandbox service of the same index, so the two counts must be equal.
replicas:
  - { name: berth-sandbox, count: 2 }
  - { name: berth-engine, count: 2 }

# Any BERTH_* variable can go here. A change rolls the pods that read it.
configMapGenerator:
  - name: berth
    namespace: berth
    literals:
      - BERTH_LOG_FORMAT=json
  - name: berth-sandbox
    namespace: berth
    literals:
      - BERTH_LOG_FORMAT=json
      - BERTH_IMAGE=python:3.13-slim
      # Your overlay must add BERTH_SNAPSHOT_STORE, with a bucket that you own.
      # The engine sees its node's memory, not its own limit. Keep this 10 GiB below that limit:
      # two builds of 4 GiB, and the engine itself.
      - BERTH_MAX_MEMORY=14GiB
