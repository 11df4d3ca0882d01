# shellcheck shell=sh
# Clones a repository into the workspace. Standard input has a line for each setting, which may be
# empty. The proxy adds any token.
set -eu
read -r url
read -r ref
IFS= read -r folder
read -r depth
read -r name
read -r email
read -r submodules
read -r lfs
# Send even `localhost` through the proxy, which decides whether it is allowed.
export GIT_TERMINAL_PROMPT=0 GIT_LFS_SKIP_SMUDGE=1 no_proxy='' NO_PROXY=''

fail() {
  echo "$*" >&2
  exit 1
}

# Gives the current repository its author and LFS files, and then does the same for its submodules.
# `git submodule foreach` would fail on a nested repository that was committed by mistake.
prepare() {
  git config user.name "$name"
  git config user.email "$email"
  if [ "$lfs" ] && [ "$(git ls-files ':(attr:filter=lfs)' | head -n 1)" ]; then
    (unset GIT_LFS_SKIP_SMUDGE && git lfs install --local >/dev/null && git lfs pull) ||
      fail "LFS files could not be fetched; skip_lfs (--repo-no-lfs) leaves them as pointers"
  fi
  [ "$submodules" ] && [ -f .gitmodules ] || return 0
  git config --file .gitmodules --name-only --get-regexp '^submodule\..*\.path$' | while IFS= read -r key; do
    path=$(git config --file .gitmodules "$key")
    git --literal-pathspecs ls-files --stage -- "$path" | grep -q ^160000 || continue
    git -c "$instead=$ssh_short" -c "$instead=$ssh_long" --literal-pathspecs \
      submodule --quiet update --init ${depth:+--depth "$depth"} -- "$path" </dev/null ||
      fail "A submodule could not be cloned; skip_submodules (--repo-no-submodules) leaves them out"
    [ -e "./$path/.git" ] || continue
    (
      cd "./$path"
      git config --add "$instead" "$ssh_short"
      git config --add "$instead" "$ssh_long"
      prepare </dev/null
    )
  done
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

# There is no SSH key, and the same host serves the same repositories over HTTP.
site=$(echo "$url" | cut -d/ -f1-3)
host=$(echo "${site#*//}" | sed 's/.*@//; s/:[0-9]*$//')
instead=url.$site/.insteadOf ssh_short=git@$host: ssh_long=ssh://git@$host/
prepare
