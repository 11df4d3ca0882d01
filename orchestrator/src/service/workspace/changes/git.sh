# shellcheck shell=sh
# Prints the workspace's changes since it was cloned, and then their size on stderr.
set -eu
cd /workspace
scratch=$(mktemp -d .git/berth-diff.XXXXXX)
trap 'rm -rf "$scratch"' EXIT
# A separate index leaves what the agent has staged unchanged.
[ ! -f .git/index ] || cp -p .git/index "$scratch/index"
export GIT_INDEX_FILE="$scratch/index"
git add --all
git diff-index --cached --patch --binary --find-renames refs/berth/base -- >"$scratch/patch"
cat "$scratch/patch"
wc -c <"$scratch/patch" >&2
