#!/bin/sh
# Run the Python tests on several releases of PyTorch, each in an environment under .matrix/.
# Usage: torch_matrix.sh PYTHON_WITH_BUILD. Set RELEASES to choose; "newest" is PyPI's latest.
set -eu
"$1" -m build --wheel --outdir .matrix/wheel >/dev/null
wheel=$(ls -t .matrix/wheel/*.whl | head -n 1)

for release in ${RELEASES:-2.8.0 2.13.0 2.14.1}; do
    home=".matrix/$release"
    if [ ! -x "$home/bin/python" ]; then
        # conda-forge has small CPU builds of these two. PyPI's bring several GB of CUDA.
        case "$release:$(command -v micromamba || true)" in
        2.8.0:?*) micromamba create -qy -p "$PWD/$home" -c conda-forge python=3.11 pip pytorch-cpu=2.8.0 ;;
        2.14.1:?*) micromamba create -qy -p "$PWD/$home" -c conda-forge python=3.13 pip pytorch-cpu=2.14.1 ;;
        newest:*) "$1" -m venv "$home" && "$home/bin/python" -m pip install -q --upgrade torch ;;
        *) "$1" -m venv "$home" && "$home/bin/python" -m pip install -q "torch==$release" ;;
        esac
    fi
    "$home/bin/python" -m pip install -q "${wheel}[test]"
    "$home/bin/python" -m pip install -q --force-reinstall --no-deps "$wheel"
    "$home/bin/python" -c "import platform, torch; print('torch', torch.__version__, 'on Python', platform.python_version())"
    "$home/bin/python" -m pytest -q -n 2 --dist loadfile --ignore tests/browser \
        --ignore tests/test_packaging.py --ignore tests/test_notebooks.py
done
