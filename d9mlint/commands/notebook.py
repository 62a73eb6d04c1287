"""Execute a notebook's cells in a kernel of this Python, and print what they print. The file is not changed.

It is run by its path, so that the user's folder is not on its `sys.path`.
"""

import hashlib
import os
import re
import signal
import sys
import tempfile
from typing import Any

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_MARKUP = re.compile(r"<(script|style)\b.*?</\1>|<[^>]*>", re.DOTALL)


def main(path: str, seed: str | None = None) -> int:
    import nbformat
    from jupyter_client.kernelspec import KernelSpec
    from jupyter_client.manager import AsyncKernelManager
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError, DeadKernelError

    class Manager(AsyncKernelManager):  # type: ignore[misc]
        kernel_spec = KernelSpec(
            argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"], language="python"
        )

    class Client(NotebookClient):  # type: ignore[misc]
        def output(self, outs: Any, msg: dict[str, Any], display_id: Any, cell_index: int) -> None:
            _show(msg["content"])

        async def async_execute_cell(self, cell: Any, cell_index: int, *args: Any, **kwargs: Any) -> None:
            """The kernel leaves by itself. Asked to shut down, it may abort in a race with the thread that replies."""
            await super().async_execute_cell(cell, cell_index, *args, **kwargs)
            if cell_index == len(self.nb.cells) - 1:
                self.kc.execute("__import__('IPython').get_ipython().ask_exit()", silent=True)
                await self.km.finish_shutdown()

    try:
        with open(path, encoding="utf-8-sig") as file:
            notebook = nbformat.read(file, as_version=4)
    except (OSError, ValueError, AttributeError, nbformat.ValidationError) as error:
        print(f"d9mlint: {path} is not a notebook: {error}", file=sys.stderr)
        return 2
    language = notebook.metadata.get("kernelspec", {}).get("language", "python")
    if not language.lower().startswith("python"):
        print(f"d9mlint: {path} is a notebook in {language}, and only Python's can be run", file=sys.stderr)
        return 2

    async def restart_streams(**cell: object) -> None:
        """The kernel draws as it starts, and not the same amount each time."""
        if seed is not None and not client.code_cells_executed:
            await client.kc.execute_interactive(f"__import__('d9m').seed({int(seed)})", silent=True)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    with tempfile.TemporaryDirectory() as folder:
        local = {"transport": "ipc", "ip": os.path.join(folder, "kernel")} if os.name == "posix" else {}
        client = Client(
            notebook, km=Manager(**local), timeout=None, startup_timeout=600, on_cell_execute=restart_streams
        )
        client.extra_arguments = ["--IPKernelApp.capture_fd_output=False", "--HistoryManager.enabled=False"]
        try:
            client.execute(cwd=os.path.dirname(os.path.abspath(path)), cleanup_kc=True)
        except CellExecutionError:
            return 1
        except DeadKernelError:
            print(f"d9mlint: the kernel died while it ran {path}", file=sys.stderr)
            return 1
    return 0


def _show(content: dict[str, Any]) -> None:
    if "traceback" in content:
        print(_COLOUR.sub("", "\n".join(content["traceback"])), file=sys.stderr, flush=True)
    elif "text" in content:
        print(content["text"], end="", file=sys.stderr if content["name"] == "stderr" else sys.stdout, flush=True)
    elif text := content.get("data", {}).get("text/plain"):
        print(_described(content["data"]) or text, flush=True)


def _described(data: dict[str, Any]) -> str:
    """The plain text of a figure or a styled table only names its class."""
    if not re.fullmatch(r"<.*>", data["text/plain"]):
        return ""
    if image := data.get("image/png") or data.get("image/jpeg"):
        return f"{data['text/plain']} with digest {hashlib.sha256(image.encode()).hexdigest()[:16]}"
    return " ".join(_MARKUP.sub(" ", data.get("text/html", "")).split()) or str(data.get("text/markdown", ""))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
