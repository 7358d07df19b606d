#!/usr/bin/env bash
# Runs tests on emulated ARM processors. It needs Debian with qemu-user, and changes nothing outside .venv-arm.
#
#     tests/support/scripts/arm.sh                                  the kernel, golden and conformance tests
#     tests/support/scripts/arm.sh tests/backends/test_kernels.py -k Q4_K    pytest with those arguments, on each processor
set -euo pipefail
cd "$(dirname "$0")/../../.."
folder=$PWD/.venv-arm

# apt gets a state of its own, so that the host needs no second architecture and no root.
unpack_python() {
  local state=$folder/apt root=$folder/root package
  local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state")
  mkdir -p "$state"/{lists,archives}/partial "$root"
  touch "$state/status"
  "${apt[@]}" update
  "${apt[@]}" install --yes --download-only --no-install-recommends python3 libstdc++6 libgomp1
  for package in "$state"/archives/*.deb; do
    dpkg-deb --extract "$package" "$root"
  done
  [ -e "$root/lib" ] || ln -s usr/lib "$root/lib"
  rm -r "$state"

  # With -0, sys.executable is this script, so that subprocesses are emulated too.
  cat >"$folder/python" <<'END'
#!/bin/sh
root=$(dirname "$0")/root
exec qemu-aarch64 -L "$root" -0 "$0" -E "PYTHONHOME=$root/usr" "$root/usr/bin/python3" "$@"
END
  chmod +x "$folder/python"
}

install_wheels() {
  local version glibc minor
  read -r version glibc < <("$folder/python" -c \
    'import platform, sysconfig; print(sysconfig.get_python_version(), platform.libc_ver()[1])')
  local pip=("$folder/host/bin/pip" install --quiet --only-binary :all: --python-version "$version"
    --target "$folder/root/usr/lib/python3/dist-packages" --upgrade --platform manylinux2014_aarch64)
  for minor in $(seq 17 "${glibc#2.}"); do
    pip+=(--platform "manylinux_2_${minor}_aarch64")
  done
  "${PYTHON:-python3}" -m venv "$folder/host"
  # This torch has no CUDA on ARM. pip would read its requirements for the host, and fetch CUDA all the same.
  "${pip[@]}" --no-deps torch==2.9.1
  "${pip[@]}" . anthropic httpx openai pytest pytest-timeout networkx setuptools sympy
}

# on PROCESSOR PAGE_BYTES PYTEST_ARGUMENTS...
on() {
  echo "== $1, with pages of $2 bytes"
  QEMU_CPU=$1 QEMU_PAGESIZE=$2 "$folder/python" -m pytest --timeout 7200 "${@:3}" || status=1
}

if ! command -v qemu-aarch64 >/dev/null; then
  echo "qemu-aarch64 is missing: apt-get install qemu-user" >&2
  exit 1
fi
if ! [ "$folder/ready" -nt pyproject.toml ]; then
  rm -rf "$folder"/{apt,host,root}
  unpack_python
  install_wheels
  touch "$folder/ready"
fi

export PYTHONPATH=$PWD/src
export WARMSTATE_HOME=${WARMSTATE_HOME:-$folder/home} # Compiling takes most of a first run.
if [ $# -gt 0 ]; then
  some=("$@")
  all=("$@")
else
  # The processors differ only in their products with quantised weights.
  some=(tests/backends/test_arm.py tests/backends/test_kernels.py)
  all=("${some[@]}" tests/backends/test_golden.py tests/models/test_conformance.py -k "not (torch or triton or cuda)")
fi
status=0
on max,sve=off,pauth=off 16384 "${all[@]}" # SVE and signed pointers are slow to emulate.
on neoverse-n1 65536 "${some[@]}"
on cortex-a72 4096 "${some[@]}"
exit $status
