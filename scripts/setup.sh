# Sourced by the other scripts, from the project's root: makes the environment and brings in programs.

export PATH="$PWD/.tools/bin:$PATH:/usr/sbin:/usr/local/sbin:/opt/homebrew/sbin"

# The tests start many processes, each of which would otherwise compile the package again.
unset PYTHONDONTWRITEBYTECODE

say() { printf '%s\n' "$*" >&2; }

# environment FOLDER PIP-ARGUMENTS...: activates FOLDER, installing only if pyproject.toml has changed.
environment() {
  local folder=$1 python stamp
  shift
  if [ ! -x "$folder/bin/pip" ]; then
    for python in ${PYTHON:+"$PYTHON"} python3 python3.13 python3.12 python3.11 ""; do
      [ -n "$python" ] || { say "agentserve needs Python 3.11 or later. Install it, or set PYTHON."; exit 1; }
      "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
    done
    say "Making a Python environment in $folder."
    "$python" -c 'import ensurepip' 2>/dev/null || install_packages python3-venv || true
    "$python" -m venv --clear "$folder"
  fi
  stamp=$({ cat pyproject.toml; echo "$PWD $*"; } | cksum)
  if [ "$(cat "$folder/.installed" 2>/dev/null)" != "$stamp" ]; then
    say "Installing agentserve and its dependencies into $folder."
    "$folder/bin/python" -m pip install --quiet --upgrade 'pip>=25.1' >&2
    "$folder/bin/python" -m pip install --quiet "$@" >&2
    echo "$stamp" > "$folder/.installed"
  fi
  export VIRTUAL_ENV="$PWD/$folder" PATH="$PWD/$folder/bin:$PATH"
}

as_root() {
  if [ "$(id -u)" = 0 ]; then "$@"
  elif ! command -v sudo >/dev/null; then return 1
  elif [ -t 0 ]; then sudo "$@"
  else sudo -n "$@"
  fi
}

# install_packages DEBIAN-NAME [NAME-ELSEWHERE]
install_packages() {
  local debian=$1 other=${2:-$1}
  if command -v apt-get >/dev/null; then
    say "Installing $debian with apt-get."
    [ -n "${apt_updated:-}" ] || as_root apt-get update -qq >&2 || true
    apt_updated=1
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$debian" >/dev/null
  elif command -v brew >/dev/null; then say "Installing $other with brew."; brew install "$other" >&2
  elif command -v dnf >/dev/null; then say "Installing $other with dnf."; as_root dnf install -y "$other" >&2
  elif command -v apk >/dev/null; then say "Installing $other with apk."; as_root apk add "$other" >&2
  elif command -v pacman >/dev/null; then
    say "Installing $other with pacman."; as_root pacman -S --noconfirm "$other" >&2
  else return 1
  fi
}

# program COMMAND DEBIAN-NAME [NAME-ELSEWHERE]: succeeds if COMMAND is there afterwards.
program() {
  local command=$1
  shift
  command -v "$command" >/dev/null || { install_packages "$@" && command -v "$command" >/dev/null; }
}

# Debian keeps PostgreSQL's programs off the path.
has_postgres() { command -v initdb || compgen -G '/usr/lib/postgresql/*/bin/initdb'; } >/dev/null

# conda_program COMMAND PACKAGE: for what Debian lacks. It goes in .tools, so nothing else is touched.
conda_program() {
  local tool
  command -v "$1" >/dev/null && return
  for tool in micromamba mamba conda; do
    if command -v "$tool" >/dev/null; then
      say "Installing $2 from conda-forge into .tools."
      "$tool" create -y -q -p "$PWD/.tools/conda/$1" -c conda-forge "$2" >/dev/null || return 1
      mkdir -p .tools/bin && ln -sf "../conda/$1/bin/$1" ".tools/bin/$1"
      return
    fi
  done
  return 1
}

missing() { say "This needs $1, and it could not be installed. Install it and run this again."; exit 1; }
