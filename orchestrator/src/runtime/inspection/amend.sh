#!/bin/sh
# Runs among the files of an outcome's baseline, and puts uploaded files in their places. Reads a
# root, the folder that holds the session's present copy of it, and a file that lists paths under
# that root. Prints how many of them it could not take.
set -eu
read -r root
read -r work
read -r list

skipped=0
while IFS= read -r path; do
    skipped=$((skipped + 1))
    # A folder would bring along whatever else the agent has put in it.
    [ -f "$work/$path" ] || [ -L "$work/$path" ] || continue
    # Each folder on the way must be a real one, or a link could send the path elsewhere.
    folder='' rest=$path
    while [ "${rest#*/}" != "$rest" ]; do
        folder=$folder/${rest%%/*} rest=${rest#*/}
        [ ! -L "$work$folder" ] || continue 2
        if [ -L "$root$folder" ] || [ ! -d "$root$folder" ]; then
            rm -f "$root$folder" && mkdir "$root$folder"
        fi
    done
    if [ -L "$root/$path" ] || [ -d "$root/$path" ]; then rm -rf "${root:?}/$path"; fi
    mv -f "$work/$path" "$root/$path"
    skipped=$((skipped - 1))
done < "$list"
echo "$skipped"
