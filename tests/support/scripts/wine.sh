#!/usr/bin/env bash
# Runs tests on Windows' Python under Wine, on x86 Linux. All that it installs goes into .venv/wine.
set -euo pipefail
cd "$(dirname "$0")/../../.."

root=$PWD/.venv/wine
packages=$root/venv/Lib/site-packages
export WINEPREFIX=$root/prefix WINEDEBUG=-all
# NumPy needs more than Wine's C library has, so it gets conda-forge's. And a crash must not wait in a debugger.
export WINEDLLOVERRIDES="ucrtbase=n,b;winedbg.exe=d"

if [[ ! $root/ready -nt pyproject.toml ]]; then
  rm -rf "$root"
  mkdir -p "$root"
  micromamba create -y -q -p "$root/python" --platform win-64 -c conda-forge python=3.11
  wine winecfg -v win10
  # Rust's libraries take random numbers from a file that Wine 8 lacks. This one passes the call on.
  random=$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll
  if [[ ! -e $random ]]; then
    printf 'LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$root/random.def"
    ld -m i386pep --shared --entry 0 -o "$random" "$root/random.def"
  fi
  wine "$root/python/python.exe" -m venv --without-pip "$root/venv"
  # pip reads markers for this system, so what only Windows needs is named.
  "${PYTHON:-python3}" -m pip install --quiet --no-compile --target "$packages" \
    --platform win_amd64 --python-version 3.11 --only-binary :all: \
    . colorama filelock anthropic httpx openai pytest pytest-timeout
  rm -r "$packages/warmstate"
  winepath -w "$PWD/src" >"$packages/warmstate.pth"
  touch "$root/ready"
fi

if (($# == 0)); then
  set -- tests/system/test_system.py tests/system/test_windows.py tests/backends/test_golden.py
fi
unset PYTHONPATH
WARMSTATE_HOME='C:\warmstate' exec wine "$root/venv/Scripts/python.exe" -m pytest "$@"
