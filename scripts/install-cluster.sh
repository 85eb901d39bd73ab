#!/usr/bin/env bash
# Installs what tests/cluster needs into .components/cluster, and builds its images. It skips what
# is current. It needs root on Debian 12, except with --lint, which installs only Helm and Compose.
set -euo pipefail
cd "$(dirname "$0")/.."
die() { echo "$*" >&2; exit 1; }
command -v micromamba > /dev/null || die "Kubernetes comes from conda-forge; install micromamba first."

cluster=$PWD/.components/cluster
mkdir -p "$cluster"

# Runs the command to make $cluster/NAME, unless that was last made from the same recipe.
make_once() { # NAME RECIPE COMMAND...
  local made=$cluster/$1 recipe=$2 began=$SECONDS
  [[ -e $made && $(cat "$made.recipe" 2> /dev/null) == "$recipe" ]] && return
  rm -rf "$made" "$made.recipe"
  "${@:3}" "$made"
  echo "$recipe" > "$made.recipe"
  echo "made ${made#"$PWD/"} in $((SECONDS - began)) s"
}

digest() { cat "$@" | sha256sum; }

conda_prefix() { # PACKAGE... PREFIX
  micromamba create --quiet --yes --prefix "${!#}" --override-channels --channel conda-forge \
    "${@:1:$#-1}"
}

from_conda() { make_once "$1" "${*:2}" conda_prefix "${@:2}"; }

from_debian() {
  [[ $(dpkg-query -Wf '${db:Status-Status}\n' "$@" 2>&1 | sort -u) == installed ]] && return
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends --no-upgrade "$@" \
    > /dev/null
}

debian_files() {
  mmdebstrap --quiet --variant=extract --include=bash,coreutils,dash,libstdc++6 \
    --dpkgopt='path-exclude=/usr/share/*' --aptopt='Acquire::Languages "none"' \
    bookworm "$1" /etc/apt/sources.list.d/debian.sources
}

# The image's own Python chooses the dependencies.
wheels() {
  PATH=$cluster/python/bin:$PWD/.venv/bin:$PATH CARGO_TARGET_DIR=$PWD/target \
    deploy/build-wheels.sh "$1"
}

buildah() { command buildah --root "$scratch/root" --runroot "$scratch/run" "$@"; }

# Debian with a program in /usr/local stands in for its official image, so no registry is needed.
stand_in() { # PREFIX IMAGE
  local container
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$cluster/debian.tar" /
  buildah copy --quiet "$container" "$cluster/$1" /usr/local
  buildah config --env PATH=/usr/local/bin:/usr/bin:/bin "$container"
  buildah commit --quiet --rm "$container" "$2"
}

images() {
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  mkdir "$1"
  stand_in valkey "docker-archive:$1/valkey.tar:localhost/valkey:dev"
  stand_in python localhost/python:dev
  buildah build --quiet --isolation chroot --pull-never --build-arg BASE=localhost/python:dev \
    --build-context "wheels=$cluster/wheels" --file deploy/Dockerfile \
    --tag "docker-archive:$1/toolwave.tar:localhost/toolwave:dev" .
} > /dev/null

from_conda lint kubernetes-helm=4 docker-compose
[[ ${1-} == --lint ]] && exit
[[ $EUID == 0 ]] || die "The test cluster needs root; run this as root, on a machine made for tests."

{
  from_conda kubernetes kubernetes-{server,node,client}=1.34 etcd coredns
  from_conda valkey valkey-server=9.1
  from_conda python python=3.15 pip
  mapfile -t sources < <(git ls-files --cached --others --exclude-standard \
    clients/{cli,python}/src crates services Cargo.* hatch_build.py pyproject.toml \
    requirements.lock deploy/build-wheels.sh | sort | xargs -d '\n' ls -d 2> /dev/null)
  make_once wheels "$(digest "${sources[@]}")" wheels
} &
# Even after a failure here, nothing is left running.
trap wait EXIT
from_debian buildah catatonit containerd containernetworking-plugins iproute2 iptables mmdebstrap \
  openssl procps runc
make_once debian.tar "$(declare -f debian_files)" debian_files
wait $!

make_once images "$(declare -f images stand_in | digest - deploy/Dockerfile \
  "$cluster"/{debian.tar,python,valkey,wheels}.recipe)" images
