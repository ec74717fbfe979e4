#!/bin/sh
# install.sh engine|agent FOLDER [EXTRA...]: makes an environment with the locked versions. The agent's has no torch.
set -eu
role=$1 folder=$2
shift 2

case $role in
  engine) flags="" ;;
  agent) flags="--prune torch --prune transformers" ;;
  *) echo "error: The first argument is engine or agent, not $role." >&2 && exit 2 ;;
esac
for extra in "$@"; do flags="$flags --extra $extra"; done

source=$(dirname "$0")/..
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# shellcheck disable=SC2086
uv export --quiet --project "$source" --frozen --no-dev --no-emit-project $flags --output-file "$scratch/locked.txt"
uv build --quiet --wheel --out-dir "$scratch" "$source"
uv venv --quiet "$folder"
uv pip install --quiet --python "$folder" --no-deps --requirement "$scratch/locked.txt"
uv pip install --quiet --python "$folder" --no-deps "$scratch"/*.whl
