# Runs routers in front of the services on every node that has the daemon. It needs mvm installed, and
# the variable nomad/jobs/mvm-router with `tls_cert` and `tls_key`.

variable "routes" {
  description = "For each host name, the port of its service on the nodes"
  type        = map(number)
}

variable "count" {
  type    = number
  default = 2
}

variable "port" {
  type    = number
  default = 443
}

job "mvm-router" {
  namespace = "mvm"

  group "router" {
    count = var.count
    # A load balancer has this long to notice that the service is gone.
    shutdown_delay = "5s"

    network {
      port "https" {
        static = var.port
      }
      port "metrics" {}
    }

    service {
      name     = "mvm-router"
      port     = "https"
      provider = "nomad"

      check {
        type     = "http"
        port     = "metrics"
        path     = "/health"
        interval = "5s"
        timeout  = "2s"
      }
    }

    task "router" {
      driver       = "raw_exec"
      kill_timeout = "30s"

      config {
        command = "mvm"
        args = concat([
          "router", "--listen", "${NOMAD_ADDR_https}", "--metrics-listen", "${NOMAD_ADDR_metrics}",
          "--tls-cert", "${NOMAD_SECRETS_DIR}/tls_cert", "--tls-key", "${NOMAD_SECRETS_DIR}/tls_key",
          "--log-format", "json", "--drain-timeout", "25s",
        ], [for name, port in var.routes : "--route=${name}=nomad://mvm:${port}"])
      }

      # The task reads the catalogue through its own socket, with its own identity as the token.
      identity {
        env = true
      }

      env {
        NOMAD_ADDR = "unix://${NOMAD_SECRETS_DIR}/api.sock"
      }

      dynamic "template" {
        for_each = ["tls_cert", "tls_key"]

        content {
          data        = "{{ with nomadVar \"nomad/jobs/mvm-router\" }}{{ .${template.value} }}{{ end }}"
          destination = "secrets/${template.value}"
          perms       = "600"
          # The router reloads these files when they change.
          change_mode = "noop"
        }
      }

      resources {
        cpu    = 500
        memory = 256
      }
    }
  }
}
