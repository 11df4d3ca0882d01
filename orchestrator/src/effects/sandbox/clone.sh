# shellcheck shell=sh
# Clones a repository into the workspace. Standard input has a line for each setting, which may be
# empty. The proxy adds any token.
set -eu
read -r url
read -r ref
IFS= read -r folder
read -r depth
read -r GIT_NAME
read -r GIT_EMAIL
read -r submodules
read -r lfs
# Send even `localhost` through the proxy, which decides whether it is allowed.
export GIT_TERMINAL_PROMPT=0 GIT_LFS_SKIP_SMUDGE=1 no_proxy='' NO_PROXY=''

fail() {
  echo "$*" >&2
  exit 1
}

# Runs a command in the repository and in each of its submodules.
everywhere() {
  sh -ec "$1"
  git submodule --quiet foreach --recursive "set -e; $1"
}

mkdir -p "/workspace/$folder"
cd "/workspace/$folder"
# Remove what an earlier attempt left, if the sandbox has restarted.
find . -mindepth 1 -delete
# A shallow clone has one branch, so it must be the right one.
if ! { [ "$depth" ] && [ "$ref" ] && git clone --quiet --depth "$depth" --branch "$ref" -- "$url" . 2>/dev/null; }; then
  git clone --quiet ${depth:+--depth "$depth"} -- "$url" .
  if [ "$ref" ] && ! git checkout --quiet "$ref" -- 2>/dev/null; then
    git fetch --quiet ${depth:+--depth "$depth"} origin "$ref"
    git checkout --quiet FETCH_HEAD
  fi
fi
# The base of the session's diff. For an empty repository it is the empty tree.
git update-ref refs/berth/base "$(git rev-parse --quiet --verify HEAD || git mktree </dev/null)"
# Otherwise a shallow clone would not track the branches that it pushes.
git remote set-branches origin '*'
git config push.autoSetupRemote true

if [ "$submodules" ] && [ -f .gitmodules ]; then
  # There is no SSH key, and the same host serves the same repositories over HTTP.
  site=$(echo "$url" | cut -d/ -f1-3)
  host=$(echo "${site#*//}" | sed 's/.*@//; s/:[0-9]*$//')
  set -- -c "url.$site/.insteadOf=git@$host:" -c "url.$site/.insteadOf=ssh://git@$host/"
  git "$@" submodule --quiet update --init --recursive ${depth:+--depth "$depth"} ||
    fail "A submodule could not be cloned; skip_submodules (--repo-no-submodules) leaves them out"
  export site host
  # shellcheck disable=SC2016
  git submodule --quiet foreach --recursive '
    git config --add "url.$site/.insteadOf" "git@$host:"
    git config --add "url.$site/.insteadOf" "ssh://git@$host/"'
fi

export GIT_NAME GIT_EMAIL
# shellcheck disable=SC2016
everywhere 'git config user.name "$GIT_NAME"; git config user.email "$GIT_EMAIL"'

if [ "$lfs" ]; then
  unset GIT_LFS_SKIP_SMUDGE
  # shellcheck disable=SC2016
  everywhere 'if [ "$(git ls-files ":(attr:filter=lfs)" | head -n 1)" ]; then
    git lfs install --local >/dev/null
    git lfs pull
  fi' || fail "Its LFS files could not be fetched; skip_lfs (--repo-no-lfs) leaves them as pointers"
fi
