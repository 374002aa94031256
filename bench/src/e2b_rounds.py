"""Times a new sandbox and its first command, through E2B's SDK and through mvm's API in turn.

The arguments are the daemon's socket and the number of rounds. It prints each sample's case and milliseconds.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import httpx

from e2b import Sandbox

SCRIPT = "echo $((6 * 7))"
# The pool's refill must not slow the next sample.
SETTLING_SECONDS = 0.5

mvm = httpx.Client(
    transport=httpx.HTTPTransport(uds=sys.argv[1]),
    base_url="http://mvm/v1",
    timeout=None,
)


def call(method: str, path: str, body: object = None) -> Any:
    return mvm.request(method, path, json=body).raise_for_status().json()


def through_api() -> tuple[str, Callable[[], object]]:
    """Returns the command's output, and what removes the VM."""
    vm = call("POST", f"/pools/{pool['name']}/take", {"net": "out", "ttl_ms": 300_000})[
        "name"
    ]
    done = call(
        "POST",
        f"/vms/{vm}/exec",
        {"command": ["/bin/bash", "-l", "-c", SCRIPT], "user": "user"},
    )
    return done["stdout"], lambda: call("DELETE", f"/vms/{vm}")


def through_sdk() -> tuple[str, Callable[[], object]]:
    sandbox = Sandbox.create()
    return sandbox.commands.run(SCRIPT).stdout, sandbox.kill


[pool] = call("GET", "/pools")
for _ in range(int(sys.argv[2])):
    for case, start in ("api", through_api), ("sdk", through_sdk):
        while call("GET", f"/pools/{pool['name']}")["ready"] < pool["size"]:
            time.sleep(SETTLING_SECONDS)
        time.sleep(SETTLING_SECONDS)
        began = time.perf_counter()
        output, remove = start()
        print(case, (time.perf_counter() - began) * 1000)
        remove()
        if output != "42\n":
            sys.exit(f"the command has printed {output!r}")
