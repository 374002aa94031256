#!/usr/bin/env python3
"""Restores three clones of a snapshot through mvm's API, and sends each a line on its console.

Usage: clones.py URL TOKEN_FILE SNAPSHOT LINE PATTERN

URL and TOKEN_FILE are those of `mvm serve --listen`. Each clone is sent LINE, and has answered
when a line of its output matches the regular expression PATTERN.
"""

import json
import sys
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen


class Mvm:
    """A minimal client for the REST API. An error reply ends the program."""

    def __init__(self, url: str, token: str) -> None:
        self.url = url.rstrip("/")
        self.headers = {"Authorization": f"Bearer {token}"}

    def call(self, method: str, *path: str, **body: object) -> Any:
        url = f"{self.url}/v1/" + "/".join(quote(part, safe="") for part in path)
        request = Request(url, json.dumps(body).encode(), self.headers, method=method)
        try:
            with urlopen(request) as reply:
                return json.load(reply)
        except HTTPError as failure:
            error = json.load(failure)["error"]
            sys.exit(f"{error['code']}: {error['message']}")


def main(url: str, token_file: str, snapshot: str, line: str, pattern: str) -> None:
    lines = map(str.strip, Path(token_file).read_text("utf-8-sig").splitlines())
    mvm = Mvm(url, next(token for token in lines if token and token[0] != "#"))
    # The time to live removes the clones even if this program is killed.
    clones = mvm.call("POST", "snapshots", snapshot, "restore", count=3, ttl_ms=600_000)
    try:
        for clone in clones:
            request = {"console": {"send": line, "expect": pattern}}
            answer = mvm.call("POST", "vms", clone["name"], "ask", request=request)
            print(
                clone["name"], f"{clone['restore_ms']:.1f} ms", answer["output"].strip()
            )
    finally:
        for clone in clones:
            mvm.call("DELETE", "vms", clone["name"])


if __name__ == "__main__":
    if len(sys.argv) != 6:
        print(__doc__, file=sys.stderr)
        sys.exit(2)
    main(*sys.argv[1:])
