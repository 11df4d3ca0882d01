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
    (cd "$marker" && diff -ruN --no-dereference -x .git -x __pycache__ -x .pytest_cache \
        -x node_modules -x .venv before/ after/ 2>&1 | head -c 200000)
fi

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
