# Runs a server of the shared cache on each node whose metadata has `mvm_cache = "true"`. It needs mvm
# installed there, and the variable nomad/jobs/mvm-cache with `password`.

variable "port" {
  type    = number
  default = 6380
}

variable "memory" {
  description = "MiB for the hot entries. The folder holds ten times as much."
  type        = number
  default     = 4096
}

variable "dir" {
  description = "A folder on flash. It is outside the allocation, so that its entries outlast an update."
  type        = string
  default     = "/var/cache/mvm-shared"
}

job "mvm-cache" {
  namespace = "mvm"
  type      = "system"

  constraint {
    attribute = "${meta.mvm_cache}"
    value     = "true"
  }

  # A read needs four of its five servers.
  update {
    max_parallel = 1
  }

  group "cache" {
    network {
      port "cache" {
        static = var.port
      }
    }

    service {
      name     = "mvm-cache"
      port     = "cache"
      provider = "nomad"

      check {
        type     = "tcp"
        interval = "5s"
        timeout  = "2s"
      }
    }

    task "cache" {
      driver       = "raw_exec"
      kill_timeout = "30s"

      config {
        command = "mvm"
        args = [
          "cache-server", "--listen", "${NOMAD_ADDR_cache}", "--dir", var.dir, "--memory", "${var.memory}M",
          "--password-file", "${NOMAD_SECRETS_DIR}/password", "--log-format", "json",
        ]
      }

      template {
        data        = "{{ with nomadVar \"nomad/jobs/mvm-cache\" }}{{ .password }}{{ end }}"
        destination = "secrets/password"
        perms       = "600"
      }

      resources {
        cpu = 500
        # The index of the entries on flash, and the buffers, come on top.
        memory = var.memory + ceil(var.memory / 4) + 128
      }
    }
  }
}
