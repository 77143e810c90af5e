"""A real Jupyter server on loopback, kept apart from the user's own settings and data."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

BUILT_EXTENSION = Path(__file__).parents[2] / "python/gradwatch/labextension"
START_SECONDS = 90
SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/apputils-extension/themes": {"adaptive-theme": True},
    "@jupyterlab/docmanager-extension/plugin": {"autosave": False},
}


@dataclass
class Server:
    url: str
    token: str
    root: Path

    def request(self, method, path, body=None):
        request = urllib.request.Request(
            self.url + path,
            json.dumps(body).encode() if body else None,
            {"Authorization": f"token {self.token}"},
            method=method,
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request) as response:
            return json.loads(response.read() or "null")

    def lend_kernel(self, path):
        """Joins a notebook to the kernel that is running, if one is. It has imported torch."""
        kernels = self.request("GET", "api/kernels")
        if kernels:
            kernel = {"id": kernels[0]["id"]}
            session = {"path": path, "name": path, "type": "notebook", "kernel": kernel}
            self.request("POST", "api/sessions", session)
        return bool(kernels)

    def stop_kernels(self):
        for kernel in self.request("GET", "api/kernels"):
            self.request("DELETE", f"api/kernels/{kernel['id']}")


def isolated_environment(home):
    folders = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    folders += ["JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR"]
    return {
        **os.environ,
        **{name: str(home / name.lower()) for name in folders},
        "JUPYTER_PATH": str(home / "share"),
        "GRADWATCH_STRICT": "1",
        "OMP_NUM_THREADS": "1",
    }


@contextmanager
def jupyter_server(home):
    """Serves JupyterLab at /lab and Notebook 7 at /notebooks, with the checkout's extension."""
    environment = isolated_environment(home)
    root = home / "work"
    root.mkdir()
    if not BUILT_EXTENSION.exists():
        raise RuntimeError("The extension is not built: run `npm ci && npm run build` in labext/.")
    shutil.copytree(BUILT_EXTENSION, home / "share/labextensions/gradwatch")
    for plugin, values in SETTINGS.items():
        path = Path(environment["JUPYTERLAB_SETTINGS_DIR"], f"{plugin}.jupyterlab-settings")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))

    # Notebook 7 runs as a second extension, which takes no options from this command line.
    config = Path(environment["JUPYTER_CONFIG_DIR"], "jupyter_server_config.json")
    config.parent.mkdir()
    config.write_text(json.dumps({"JupyterNotebookApp": {"expose_app_in_browser": True}}))

    token = secrets.token_hex(16)
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"),
        "--port=0",
        f"--IdentityProvider.token={token}",
        f"--ServerApp.root_dir={root}",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
    ]
    log = home / "server.log"
    with log.open("wb") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        yield Server(wait_for_url(process, environment, log), token, root)
    finally:
        process.terminate()
        process.wait(timeout=60)


def wait_for_url(process, environment, log):
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        for info in Path(environment["JUPYTER_RUNTIME_DIR"]).glob("jpserver-*.json"):
            if (text := info.read_text()).endswith("}"):  # or it is still being written
                return json.loads(text)["url"]
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{log.read_text(errors='replace')}")
