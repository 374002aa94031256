# Runs the daemon on every node. It needs mvm installed there, and the variable nomad/jobs/mvm with
# `token`, `tls_cert` and `tls_key`.

variable "port" {
  type    = number
  default = 7070
}

variable "memory" {
  description = "MiB for the daemon and the page handler, so more than `memory_budget`. VMs come on top."
  type        = number
  default     = 4096
}

job "mvm" {
  namespace = "mvm"
  type      = "system"

  update {
    max_parallel = 1
  }

  group "service" {
    network {
      port "api" {
        static = var.port
      }
    }

    service {
      name     = "mvm"
      port     = "api"
      provider = "nomad"

      check {
        type            = "http"
        protocol        = "https"
        tls_skip_verify = true
        path            = "/health"
        interval        = "5s"
        timeout         = "2s"
      }
    }

    restart {
      delay = "2s"
      mode  = "delay"
    }

    task "serve" {
      driver = "raw_exec"
      # Longer than the drain. Nomad caps it at the client's `max_kill_timeout`, 30 s by default.
      kill_timeout = "30s"

      config {
        command = "/bin/sh"
        args = ["-ec", <<-SCRIPT
          exec mvm serve --listen "$NOMAD_ADDR_api" --token-file "$NOMAD_SECRETS_DIR/token" \
            --tls-cert "$NOMAD_SECRETS_DIR/tls_cert" --tls-key "$NOMAD_SECRETS_DIR/tls_key" \
            --log-format json --drain-timeout 25s
        SCRIPT
        ]
      }

      env {
        MVM_HOME = "/var/lib/mvm"
      }

      dynamic "template" {
        for_each = ["token", "tls_cert", "tls_key"]

        content {
          data        = "{{ with nomadVar \"nomad/jobs/mvm\" }}{{ .${template.value} }}{{ end }}"
          destination = "secrets/${template.value}"
          perms       = "600"
          # The daemon reloads these files when they change.
          change_mode = "noop"
        }
      }

      resources {
        cpu    = 500
        memory = var.memory
      }
    }
  }
}
