#!/usr/bin/env bash
# Lints the workflows, the shell scripts, the Dockerfile and the compose file. It needs micromamba and npm, and no Docker.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT

micromamba create --quiet --yes --prefix "$tools/env" --channel conda-forge actionlint docker-compose shellcheck
PATH=$tools/env/bin:$PATH
actionlint
shellcheck .ci/run scripts/*.sh
docker-compose config --quiet
npx --yes dockerfile-utils@0.16.3 lint Dockerfile
