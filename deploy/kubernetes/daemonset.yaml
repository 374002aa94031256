# Runs the daemon on every node with the label mvm=true, with pools from the bucket. It needs the
# secrets mvm-api (token, tls.crt, tls.key) and mvm-store (MVM_STORE and the AWS_* settings).
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: mvm
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: mvm
  template:
    metadata:
      labels:
        app.kubernetes.io/name: mvm
    spec:
      nodeSelector:
        kubernetes.io/arch: amd64
        mvm: "true"
      # VMMs outlive the pod only in the node's own pid namespace, and in cgroups outside the pod's.
      hostPID: true
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      containers:
        - name: service
          image: mvm
          command: [/bin/sh, -ec]
          args:
            - |
              case $NODE_IP in *:*) NODE_IP="[$NODE_IP]" ;; esac
              exec mvm serve --listen "$NODE_IP:7070" --token-file /etc/mvm/token \
                --tls-cert /etc/mvm/tls.crt --tls-key /etc/mvm/tls.key --log-format json --drain-timeout 30s
          env:
            - name: MVM_HOME
              value: /var/lib/mvm
            - name: NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
          ports:
            - name: api
              containerPort: 7070
          readinessProbe:
            httpGet: {path: /health, port: api, scheme: HTTPS}
            periodSeconds: 5
          # There is no memory limit, since `memory_budget` bounds the pages that VMs share.
          resources:
            requests: {cpu: 500m, memory: 4Gi}
          securityContext:
            privileged: true
          volumeMounts:
            - {name: home, mountPath: /var/lib/mvm}
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: api, mountPath: /etc/mvm, readOnly: true}
        - name: pools
          image: mvm
          command: [/bin/sh, -c]
          args:
            - |
              while :; do
                # The daemon's container may start later than this container.
                until mvm health >/dev/null 2>&1; do sleep 1; done
                mvm-bootstrap-pools
                sleep 60
              done
          env:
            - name: MVM_HOME
              value: /var/lib/mvm
          envFrom:
            - secretRef: {name: mvm-store}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /var/lib/mvm}
      volumes:
        - name: home
          hostPath: {path: /var/lib/mvm, type: DirectoryOrCreate}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: api
          secret: {secretName: mvm-api, defaultMode: 0400}
