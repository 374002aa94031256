# Collects the bucket's garbage. It needs the secret mvm-store, and neither KVM nor any privilege.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: mvm-gc
spec:
  schedule: "17 */6 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # A failure may be an alarm, which should be seen. The next run tries again.
      backoffLimit: 0
      # A run that is stuck would hold up all later ones. It is safe to kill.
      activeDeadlineSeconds: 18000
      template:
        spec:
          restartPolicy: Never
          nodeSelector:
            kubernetes.io/arch: amd64
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            runAsGroup: 65534
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: gc
              image: mvm
              command: [/bin/sh, -ec]
              args:
                - |
                  trap 'mvm shutdown' EXIT
                  report=$(mvm --json store gc)
                  echo "$report"
                  # With a missing or mistyped MVM_STORE, nothing would ever be collected.
                  echo "$report" | jq -e .store_exists >/dev/null
              env:
                - name: MVM_HOME
                  value: /var/lib/mvm/gc
              envFrom:
                - secretRef: {name: mvm-store}
              resources:
                requests: {cpu: 500m, memory: 1Gi}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
                readOnlyRootFilesystem: true
              volumeMounts:
                - {name: home, mountPath: /var/lib/mvm}
          volumes:
            - name: home
              emptyDir: {}
