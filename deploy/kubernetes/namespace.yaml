apiVersion: v1
kind: Namespace
metadata:
  name: mvm
  labels:
    pod-security.kubernetes.io/enforce: privileged
