# shellcheck shell=sh
# Clones into the workspace. Standard input has four lines: address, ref, user and token.
set -eu
read -r url
read -r ref
read -r GIT_USER
read -r GIT_TOKEN
# Send even `localhost` through the proxy, which decides whether it is allowed.
export GIT_USER GIT_TOKEN GIT_TERMINAL_PROMPT=0 no_proxy='' NO_PROXY=''
if [ -n "$GIT_TOKEN" ]; then
  # Set in the environment, so that no file of the clone holds it.
  # shellcheck disable=SC2016
  export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0=credential.helper \
    GIT_CONFIG_VALUE_0='!f() { printf "username=%s\npassword=%s\n" "$GIT_USER" "$GIT_TOKEN"; }; f'
fi

cd /workspace
# Remove what an earlier attempt left, if the sandbox has restarted.
find . -mindepth 1 -delete
git clone --quiet -- "$url" .
if [ -n "$ref" ] && ! git checkout --quiet "$ref" -- 2>/dev/null; then
  git fetch --quiet origin "$ref"
  git checkout --quiet FETCH_HEAD
fi
# The base of the session's diff. For an empty repository it is the empty tree.
git update-ref refs/berth/base "$(git rev-parse --quiet --verify HEAD || git mktree </dev/null)"
git config user.name Berth
git config user.email berth@localhost
