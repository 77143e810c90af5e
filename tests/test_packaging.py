"""One `pip install` brings the package and a current extension, however it is given the source."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

pytest.importorskip("hatchling")
if shutil.which("npm") is None:
    pytest.skip("building from source needs Node.js", allow_module_level=True)

pytestmark = pytest.mark.timeout(600)

ROOT = Path(__file__).parents[1]
EXTENSION = "share/jupyter/labextensions/gradwatch"
SOURCES = ["labext", "python", "hatch_build.py", "pyproject.toml", ".gitignore"]
DOCUMENTS = ["README.md", "THIRD_PARTY_NOTICES.md", "LICENSE"]
BUILT = shutil.ignore_patterns("node_modules", "lib", "labextension", "static", "__pycache__")


def run(*command, cwd, check=True, **environment):
    result = subprocess.run(
        command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def build(source, target, out, *, node=True, check=True):
    command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", out]
    return run(*command, cwd=source, check=check, **({} if node else {"PATH": ""}))


def pip_install(requirement, prefix):
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
    pip = [sys.executable, "-m", "pip", "install", *options, "--prefix", prefix]
    run(*pip, requirement, cwd=prefix.parent)


def only(folder, pattern):
    (path,) = folder.glob(pattern)
    return path


def copy_sources(clone):
    """What a fresh clone holds: nothing built, and no node_modules."""
    clone.mkdir()
    for path in (ROOT / name for name in SOURCES + DOCUMENTS):
        if path.is_dir():
            shutil.copytree(path, clone / path.name, ignore=BUILT)
        elif path.exists():
            shutil.copy(path, clone)
    return clone


def with_node_modules(clone):
    """Spares a test the `npm ci` that the install from a git URL already exercises."""
    installed = ROOT / "labext/node_modules"
    if installed.exists():
        (clone / "labext/node_modules").symlink_to(installed, target_is_directory=True)
        # Otherwise `npm ci` would empty the checkout's own folder through the link.
        os.utime(clone / "labext/package-lock.json", (0, 0))
    return clone


def assert_installed(prefix):
    extension = prefix / EXTENSION
    metadata = json.loads((extension / "package.json").read_text())["jupyterlab"]["_build"]
    assert (extension / metadata["load"]).is_file()
    assert (extension / "install.json").is_file()

    package = only(prefix, "**/site-packages/gradwatch")
    assert "EPL-2.0" in (package / "THIRD_PARTY_NOTICES.md").read_text()
    assert not (package / "labextension").exists()
    script = "from gradwatch.render import assets; assets.read_asset('widget.js'); print(assets)"
    result = run(sys.executable, "-c", script, cwd=prefix, PYTHONPATH=str(package.parent))
    assert prefix.name in result.stdout


@pytest.fixture
def clone(tmp_path):
    return copy_sources(tmp_path / "clone")


def test_a_git_url_installs_package_and_extension(clone, tmp_path):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Sources"]):
        run(*git, *arguments, cwd=clone)
    pip_install(f"git+{clone.as_uri()}", tmp_path / "from-git")
    assert_installed(tmp_path / "from-git")


def test_a_clone_installs_package_and_extension(clone, tmp_path):
    pip_install(with_node_modules(clone), tmp_path / "from-clone")
    assert_installed(tmp_path / "from-clone")


def test_the_sdist_and_its_wheel_need_no_node(clone, tmp_path):
    build(with_node_modules(clone), "sdist", tmp_path / "dist")
    with tarfile.open(only(tmp_path, "dist/*.tar.gz")) as sdist:
        assert not [name for name in sdist.getnames() if "node_modules" in name]
        sdist.extractall(tmp_path / "sdist", filter="data")
    build(only(tmp_path, "sdist/*"), "wheel", tmp_path / "dist", node=False)
    pip_install(only(tmp_path, "dist/*.whl"), tmp_path / "from-wheel")
    assert_installed(tmp_path / "from-wheel")


def test_a_source_build_without_node_says_so(clone, tmp_path):
    result = build(clone, "wheel", tmp_path / "dist", node=False, check=False)
    assert result.returncode != 0
    assert "needs Node.js" in result.stderr
    assert "Traceback" not in result.stderr


def test_changed_sources_are_built_again(clone, tmp_path):
    build(with_node_modules(clone), "wheel", tmp_path / "old")
    labels = clone / "python/gradwatch/wording/en/viewer.toml"
    labels.write_bytes(labels.read_bytes().replace(b"Apply to cell", b"A newer label"))
    assert build(clone, "wheel", tmp_path / "new", node=False, check=False).returncode != 0

    build(clone, "wheel", tmp_path / "new")
    with zipfile.ZipFile(only(tmp_path, "new/*.whl")) as wheel:
        scripts = {name: wheel.read(name) for name in wheel.namelist() if name.endswith(".js")}
    assert not [name for name, text in scripts.items() if b"Apply to cell" in text]
    current = [name for name, text in scripts.items() if b"A newer label" in text]
    assert "gradwatch/static/widget.js" in current
    assert any(EXTENSION in name for name in current)


def test_the_lock_file_names_no_registry():
    packages = json.loads((ROOT / "labext/package-lock.json").read_text())["packages"]
    assert [name for name, package in packages.items() if "resolved" in package] == []
