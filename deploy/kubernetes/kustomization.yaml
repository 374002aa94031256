apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: mvm
resources:
  - namespace.yaml
  - daemonset.yaml
  - cronjob.yaml
images:
  # Where you pushed the image of the Containerfile.
  - name: mvm
    newName: registry.example/mvm
    newTag: 0.2.0
