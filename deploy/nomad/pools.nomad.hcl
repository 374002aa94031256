# Keeps every node's pools on the newest labelled snapshots in the bucket. The variable nomad/jobs
# gives MVM_STORE and the AWS_* settings.

variable "interval" {
  description = "Seconds between two looks at the bucket"
  type        = number
  default     = 60
}

job "mvm-pools" {
  namespace = "mvm"
  type      = "system"

  group "pools" {
    task "bootstrap" {
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args = ["-c", <<-SCRIPT
          while :; do
            # The daemon's job may start later than this job.
            until mvm health >/dev/null 2>&1; do sleep 1; done
            mvm-bootstrap-pools
            sleep ${var.interval}
          done
        SCRIPT
        ]
      }

      env {
        MVM_HOME = "/var/lib/mvm"
      }

      template {
        data        = <<-ENV
          {{ with nomadVar "nomad/jobs" }}{{ range .Tuples }}{{ .K }}={{ .V | toJSON }}
          {{ end }}{{ end }}
        ENV
        destination = "secrets/store.env"
        env         = true
        perms       = "600"
      }

      resources {
        cpu    = 100
        memory = 256
      }
    }
  }
}
