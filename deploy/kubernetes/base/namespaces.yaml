apiVersion: v1
kind: Namespace
metadata:
  name: berth
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
# Holds the Docker engines and nothing else, so that nothing else may be privileged.
apiVersion: v1
kind: Namespace
metadata:
  name: berth-engine
  labels:
    pod-security.kubernetes.io/enforce: privileged
