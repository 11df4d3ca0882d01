#!/bin/sh
# Runs where /workspace is as it was when the turn began, and leaves the agent's files there with
# the protected paths put back. Reads a marker, the folder of the agent's files, whether to print a
# diff, and then the protected paths, one a line.
set -eu
read -r marker
read -r work
read -r wants_diff
mkdir "$marker" || { echo "the copy's container was restarted" >&2; exit 1; }

if [ "$wants_diff" = true ]; then
    ln -s /workspace "$marker/before"
    ln -s "$work" "$marker/after"
    compare() {
        (cd "$marker" && diff -rN --no-dereference -x .git -x __pycache__ -x .pytest_cache \
            -x node_modules -x .venv "$@" before/ after/) || [ $? = 1 ]
    }
    # Every name comes first and each file has a share, so that a large one hides no other.
    compare -q > "$marker/names"
    compare -u > "$marker/diff"
    awk '/^diff /{n=0} {n+=length+1} n<20000{print; cut=0} n>=20000&&!cut++{print "[The rest of this file is cut.]"}' \
        "$marker/diff" | cat "$marker/names" - > "$marker/shown"
    head -c 200000 "$marker/shown"
    [ "$(wc -c < "$marker/shown")" -le 200000 ] || printf '\n[The rest of the diff is cut.]\n'
fi

# Python would run these in place of a protected file.
find "$work" -name __pycache__ -prune -exec rm -rf {} +

while IFS= read -r path; do
    # Each folder on the way must be a real one, or a link could send the path elsewhere.
    folder=$work rest=$path
    while [ "${rest#*/}" != "$rest" ]; do
        folder=$folder/${rest%%/*} rest=${rest#*/}
        if [ -L "$folder" ] || [ ! -d "$folder" ]; then rm -f "$folder" && mkdir "$folder"; fi
    done
    rm -rf "${work:?}/$path"
    if [ -e "/workspace/$path" ] || [ -L "/workspace/$path" ]; then
        cp -a "/workspace/$path" "$work/$path"
    fi
done

find /workspace -type d ! -perm -u+w -exec chmod u+w {} +
find /workspace -mindepth 1 -delete
cp -a "$work/." /workspace
