# Collects the bucket's garbage, on any one node. The variable nomad/jobs gives MVM_STORE and the
# AWS_* settings.

variable "schedule" {
  type    = string
  default = "17 */6 * * *"
}

job "mvm-gc" {
  namespace = "mvm"
  type      = "batch"

  periodic {
    crons            = [var.schedule]
    prohibit_overlap = true
  }

  group "gc" {
    # A failure may be an alarm, which should be seen. The next run tries again.
    restart {
      attempts = 0
    }

    reschedule {
      attempts = 0
    }

    task "gc" {
      driver = "raw_exec"

      config {
        command = "/bin/sh"
        args = ["-ec", <<-SCRIPT
          trap 'mvm shutdown' EXIT
          report=$(mvm --json store gc)
          echo "$report"
          # With a missing or mistyped MVM_STORE, nothing would ever be collected.
          echo "$report" | jq -e .store_exists >/dev/null
        SCRIPT
        ]
      }

      env {
        # The job has its own home, so that it does not depend on the node's daemon.
        MVM_HOME = "${NOMAD_TASK_DIR}/home"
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
        cpu    = 500
        memory = 1024
      }
    }
  }
}
