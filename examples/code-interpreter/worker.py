"""One context of the code interpreter: an IPython shell that runs cells for server.py.

Requests and events are lines of JSON on the socket that the first argument names. What a cell prints goes to
the standard streams, so that the server also gets the output of the cell's child processes.
"""

import base64
import io
import json
import math
import os
import random
import signal
import socket
import sys
from typing import Any

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

# The SDK's field for each media type.
FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}

channel = socket.socket(fileno=int(sys.argv[1]))
channel.set_inheritable(False)


def plain(value: Any) -> object:
    """The value in the types that JSON has. It has no NaN and no infinity, so those become None."""
    is_numpy = type(value).__module__ == "numpy" and hasattr(value, "tolist")
    match value := value.tolist() if is_numpy else value:
        case float() if not math.isfinite(value):
            return None
        case None | int() | float() | str():
            return value
        case bytes():
            return base64.b64encode(value).decode()
        case dict():
            return {str(key): plain(item) for key, item in value.items()}
        case list() | tuple() | set():
            return [plain(item) for item in value]
    return str(value)


def send(kind: str, **fields: object) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    channel.sendall(json.dumps(plain({"type": kind, **fields})).encode() + b"\n")


def send_result(formats: dict[str, Any], **fields: object) -> None:
    known = {FIELDS[kind]: value for kind, value in formats.items() if kind in FIELDS}
    extra = {kind: value for kind, value in formats.items() if kind not in FIELDS}
    send("result", extra=extra, **known, **fields)


def columns_of(value: Any) -> dict[str, list[Any]] | None:
    """The columns of a pandas DataFrame, with None for each missing value."""
    pandas = sys.modules.get("pandas")
    if pandas is None or not isinstance(value, pandas.DataFrame):
        return None
    cells = value.astype(object).where(value.notna(), None)
    return {str(name): column.tolist() for name, column in cells.items()}


class LastValue(DisplayHook):
    """Reports the value of a cell's last expression."""

    def __call__(self, result: Any = None) -> None:
        if result is None or self.quiet():
            return
        formats, _ = self.compute_format_data(result)
        if isinstance(result, str):
            formats["text/plain"] = result
        if formats:
            send_result(formats, is_main_result=True, data=columns_of(result))


class Displays(DisplayPublisher):
    """Reports what a cell passes to `display`, such as plots."""

    def publish(self, data: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        send_result(data, is_main_result=False)


class Shell(InteractiveShell):
    def _showtraceback(
        self, kind: type, value: BaseException, lines: list[str]
    ) -> None:
        send("error", name=kind.__name__, value=str(value), traceback="\n".join(lines))

    def enable_gui(self, gui: str | None = None) -> None:
        """Matplotlib calls this. Plots are images, so there is no event loop."""


def run_cell(shell: Shell, code: str, env: dict[str, str]) -> None:
    """Runs a cell with `env` added. Only a cell can be interrupted."""
    before = {name: os.environ.get(name) for name in env}
    os.environ.update(env)
    send("number_of_executions", execution_count=shell.execution_count)
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        shell.run_cell(code, store_history=True)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    for name, value in before.items():
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})


def main() -> None:
    for stream in sys.stdout, sys.stderr:
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(line_buffering=True)
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    sys.path[0] = ""
    config = Config(
        {
            "HistoryManager": {"enabled": False},
            "InteractiveShell": {"colors": "nocolor"},
        }
    )
    shell = Shell.instance(
        config=config, displayhook_class=LastValue, display_pub_class=Displays
    )
    shell.run_cell("pass")
    send("done")
    sandbox_env = None
    for line in channel.makefile("rb"):
        request = json.loads(line)
        if sandbox_env is None:
            # Each sandbox starts from one snapshot of this process.
            random.seed()
        # A sandbox that is created from a later snapshot has its own variables too.
        if sandbox_env != request["sandbox_env"]:
            sandbox_env = request["sandbox_env"]
            os.environ.update(sandbox_env)
        run_cell(shell, request["code"], request["env"])
        send("done")


if __name__ == "__main__":
    main()
