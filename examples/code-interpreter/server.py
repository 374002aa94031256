"""The server that E2B's code interpreter SDK calls in a sandbox. Each context is a process of worker.py."""

import codecs
import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

PORT = 49999
HOME = "/home/user"
WORKER = Path(__file__).with_name("worker.py")
# The most that a pipe holds, so one read empties it.
PIPE_BYTES = 1 << 20

Json = dict[str, Any]


class Refusal(Exception):
    """A request's status and message."""


def sandbox_env() -> dict[str, str]:
    """The variables that the sandbox was created with, and those for trusting the host's proxy."""
    metadata, trust = Path("/run/mvm/metadata"), Path("/run/mvm/ca.env")
    lines = trust.read_text().splitlines() if trust.exists() else []
    settings = json.loads(metadata.read_bytes() or b"{}")
    return {**dict(line.split("=", 1) for line in lines), **settings.get("env", {})}


class Worker:
    def __init__(self, cwd: str) -> None:
        self.channel, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, WORKER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                cwd=cwd,
                start_new_session=True,
            )
        decoder = codecs.getincrementaldecoder("utf-8")
        pipes = {"stdout": self.process.stdout, "stderr": self.process.stderr}
        self.streams = {
            pipe: (name, decoder("replace")) for name, pipe in pipes.items() if pipe
        }
        events = list(self.events(None))
        if any(event["type"] == "error" for event in events):
            raise Refusal(
                HTTPStatus.INTERNAL_SERVER_ERROR, f"the context did not start: {events}"
            )

    def events(self, client: socket.socket | None) -> Iterator[Json]:
        """Yields a cell's events until it is done. If `client` goes away, the cell is interrupted."""
        unread = b""
        while True:
            sources: list[Any] = [self.channel, *self.streams, *filter(None, [client])]
            ready, _, _ = select.select(sources, [], [])
            if client in ready:
                client = None
                self.signal(signal.SIGINT)
            received = self.channel.recv(PIPE_BYTES) if self.channel in ready else None
            # All that was printed before an event is in the pipes by now.
            yield from self.output()
            if received == b"":
                cause = f"the context has exited with {self.process.wait()}, and its variables are lost"
                yield {
                    "type": "error",
                    "name": "ContextExited",
                    "value": cause,
                    "traceback": "",
                }
                return
            *lines, unread = (unread + (received or b"")).split(b"\n")
            for event in map(json.loads, lines):
                if event["type"] == "done":
                    return
                yield event

    def output(self) -> Iterator[Json]:
        for pipe in select.select(list(self.streams), [], [], 0)[0]:
            (name, decoder), data = (
                self.streams[pipe],
                os.read(pipe.fileno(), PIPE_BYTES),
            )
            if not data:
                del self.streams[pipe]
            if text := decoder.decode(data):
                yield {"type": name, "text": text, "timestamp": time.time_ns()}

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


class Context:
    def __init__(self, cwd: str) -> None:
        if not os.path.isdir(cwd):
            raise Refusal(HTTPStatus.BAD_REQUEST, f"{cwd} is not a folder")
        self.info = {"id": str(uuid.uuid4()), "language": "python", "cwd": cwd}
        self.one_cell = threading.Lock()
        self.worker = Worker(cwd)

    def run(
        self, code: str, env: dict[str, str], client: socket.socket
    ) -> Iterator[Json]:
        with self.one_cell:
            if self.worker.process.poll() is not None:
                self.worker = Worker(self.info["cwd"])
            request = {"code": code, "env": env, "sandbox_env": sandbox_env()}
            self.worker.channel.sendall(json.dumps(request).encode() + b"\n")
            yield from self.worker.events(client)

    def stop(self) -> None:
        """Ends the worker. The next cell gets a new one."""
        self.worker.signal(signal.SIGKILL)
        self.worker.process.wait()


default = Context(HOME)
contexts = {default.info["id"]: default}


def find(context_id: str) -> Context:
    if context_id not in contexts:
        raise Refusal(HTTPStatus.NOT_FOUND, f"there is no context {context_id}")
    return contexts[context_id]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self) -> None:
        body = json.loads(
            self.rfile.read(int(self.headers.get("Content-Length", 0))) or b"{}"
        )
        try:
            if (language := body.get("language") or "python").lower() != "python":
                raise Refusal(
                    HTTPStatus.BAD_REQUEST,
                    f"this template runs Python, and not {language}",
                )
            if (self.command, self.path) == ("POST", "/execute"):
                context = (
                    find(body["context_id"]) if body.get("context_id") else default
                )
                self.stream(
                    context.run(
                        body["code"], body.get("env_vars") or {}, self.connection
                    )
                )
            else:
                self.reply(HTTPStatus.OK, json.dumps(self.route(body)))
        except Refusal as refusal:
            self.reply(*refusal.args)

    do_GET = do_POST = do_DELETE = answer

    def route(self, body: Json) -> object:
        match [self.command, *self.path.split("/")[1:]]:
            case ["GET", "health"]:
                pass
            case ["GET", "contexts"]:
                return [context.info for context in list(contexts.values())]
            case ["POST", "contexts"]:
                context = Context(body.get("cwd") or HOME)
                contexts[context.info["id"]] = context
                return context.info
            case ["POST", "contexts", context_id, "restart"]:
                find(context_id).stop()
            case ["DELETE", "contexts", context_id]:
                find(context_id).stop()
                del contexts[context_id]
            case _:
                raise Refusal(
                    HTTPStatus.NOT_FOUND,
                    f"there is no route {self.command} {self.path}",
                )
        return {}

    def reply(self, status: HTTPStatus, text: str) -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def stream(self, events: Iterator[Json]) -> None:
        """Sends each event as a chunk, so that a client can tell a stream that was cut off."""
        self.send_response(HTTPStatus.OK)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for event in events:
            self.send_chunk(json.dumps(event).encode() + b"\n")
        self.send_chunk(b"")

    def send_chunk(self, data: bytes) -> None:
        # Without a client, the cell's events must still be read to their end.
        with contextlib.suppress(ConnectionError):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))


ThreadingHTTPServer(("127.0.0.1", PORT), Handler).serve_forever()
