#!/bin/sh
# Run the Python tests on several releases of PyTorch, each in an environment under $MATRIX.
# Usage: torch_matrix.sh PYTHON_WITH_BUILD. Set RELEASES to choose. "newest" is PyPI's latest, and
# "lowest" is the oldest version that pyproject.toml allows of everything, torch included.
set -eu
unset PYTHONPATH # it is the wheel that is tested
matrix=${MATRIX:-$PWD/.matrix}
"$1" -m build --wheel --outdir "$matrix/wheel" >/dev/null
wheel=$(ls -t "$matrix"/wheel/*.whl | head -n 1)
grep -oE '"[a-z][a-z0-9-]*>=[0-9.]+' pyproject.toml | sed -E 's/"(.*)>=(.*)/\1==\2.*/' >"$matrix/lowest.txt"

for release in ${RELEASES:-2.6.0 2.8.0 2.13.0 2.14.1 newest}; do
    home="$matrix/$release" torch=$release extras=test constraints=/dev/null
    skipped="--ignore tests/browser --ignore tests/test_notebooks.py"
    if [ "$release" = lowest ]; then
        torch=$(sed -n 's/^torch==//p' "$matrix/lowest.txt") constraints="$matrix/lowest.txt"
        extras=test,browser skipped="--ignore tests/test_notebooks.py"
    fi
    if [ ! -x "$home/bin/python" ]; then
        # conda-forge has small CPU builds. PyPI's bring several GB of CUDA.
        case "$release:$(command -v micromamba || true)" in
        lowest:?* | 2.[5-8].*:?*) micromamba create -qy -p "$home" -c conda-forge python=3.11 pip "pytorch-cpu=$torch" ;;
        2.14.1:?*) micromamba create -qy -p "$home" -c conda-forge python=3.13 pip pytorch-cpu=2.14.1 ;;
        newest:*) "$1" -m venv "$home" && "$home/bin/python" -m pip install -q --upgrade torch ;;
        *) "$1" -m venv "$home" && "$home/bin/python" -m pip install -q "torch==$torch" ;;
        esac
    fi
    "$home/bin/python" -m pip install -q --constraint "$constraints" "${wheel}[$extras]"
    "$home/bin/python" -m pip install -q --force-reinstall --no-deps "$wheel"
    "$home/bin/python" -c "import platform, torch; print('torch', torch.__version__, 'on Python', platform.python_version())"
    "$home/bin/python" -m pytest -q -n 2 --dist loadfile --ignore tests/test_packaging.py $skipped
done
