# For trying Berth out: its own PostgreSQL, one small engine, and snapshots on a volume, not in S3.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../base
  - postgres.yaml

replicas:
  - { name: berth-sandbox, count: 1 }
  - { name: berth-engine, count: 1 }

configMapGenerator:
  - name: berth-sandbox
    namespace: berth
    behavior: merge
    literals:
      - BERTH_SNAPSHOT_STORE=/var/lib/berth/snapshots
      - BERTH_MAX_MEMORY=4GiB

patches:
  - target: { kind: StatefulSet, name: berth-engine }
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/resources
        value: { requests: { cpu: 500m, memory: 1Gi }, limits: { memory: 6Gi } }
      - op: replace
        path: /spec/volumeClaimTemplates/0/spec/resources/requests/storage
        value: 30Gi
  - target: { kind: HorizontalPodAutoscaler }
    patch: |
      - { op: replace, path: /spec/minReplicas, value: 1 }
