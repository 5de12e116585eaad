#!/usr/bin/env bash
# Cross-compiles the portable CPU engine for aarch64, and runs parity tests on it under qemu.
# Needs Debian's g++-aarch64-linux-gnu and qemu-user, micromamba, and `make build`.
set -euo pipefail
cd "$(dirname "$0")/.."
export PATH=$PWD/.venv/bin:$PATH
work=$PWD/build/aarch64
root=$work/python

if [ ! -d "$root" ]; then
  micromamba create --yes --quiet --prefix "$root" --platform linux-aarch64 -c conda-forge python=3.11
  pip install --quiet --no-compile --target "$root/lib/python3.11/site-packages" --python-version 3.11 \
    --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --only-binary :all: \
    --no-deps torch==2.6.0 numpy typing_extensions sympy==1.13.1 mpmath==1.3.0 networkx filelock
  pip install --quiet --no-compile --target "$root/lib/python3.11/site-packages" --python-version 3.11 \
    --platform manylinux2014_aarch64 --only-binary :all: pytest hypothesis pybind11 wrapt
fi

cmake -G Ninja -S . -B "$work/cmake" -DCMAKE_BUILD_TYPE=Release -DFUSEDOPT_CUDA=OFF -DFUSEDOPT_WERROR=ON \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DPython_EXECUTABLE="$(command -v python)" -DPython_INCLUDE_DIR="$root/include/python3.11" \
  -Dpybind11_DIR="$(python -m pybind11 --cmakedir)" -DPYBIND11_USE_CROSSCOMPILING=ON \
  -DPYTHON_MODULE_EXTENSION=.so -DPYTHON_IS_DEBUG=OFF -DPYTHON_MODULE_DEBUG_POSTFIX=
cmake --build "$work/cmake"

rm -rf "$work/copy" && mkdir "$work/copy"
git ls-files -z csrc fusedopt tests pyproject.toml | xargs -0 cp --parents -t "$work/copy"
cmake --install "$work/cmake" --prefix "$work/copy/fusedopt"

cd "$work/copy"
# The libraries that are compiled at their first use must be for aarch64 too.
export CXX=aarch64-linux-gnu-g++ FUSEDOPT_CACHE=$work/cache
emulated=(qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu "$root/bin/python3.11")
"${emulated[@]}" -m fusedopt check
"${emulated[@]}" -m pytest -q tests/kernels/test_parity.py -k "portable and not many_steps and not random"
