#!/bin/sh
# Runs among the files of an outcome's baseline, and puts uploaded files in their places. Reads a
# root, the folder that holds the session's present copy of it, and a file with a line for each upload
# under that root: "NUMBER DIGEST PATH". Prints the numbers of those that it could not take.
set -eu
read -r root
read -r work
read -r list

# No mode may stand in the way. The baseline's folders get theirs back in the end.
find "$work" -type d ! -perm -700 -exec chmod u+rwx {} \;
locked=''
unlock() {
    [ -r "$1" ] && [ -w "$1" ] && [ -x "$1" ] && return
    locked="$(stat -c %a "$1") $1
$locked"
    chmod u+rwx "$1"
}
unlock "$root"

digest() {
    if [ -L "$1" ]; then
        printf link: && readlink -n "$1" | sha256sum
    elif [ -f "$1" ] && [ -r "$1" ]; then
        sha256sum < "$1"
    fi
}

while IFS= read -r line; do
    number=${line%% *} line=${line#* }
    sent=${line%% *} path=${line#* }
    # The session's sandbox may have changed the file since. This copy is out of its reach.
    found=$(digest "$work/$path")
    [ "${found%% *}" = "$sent" ] || { echo "$number"; continue; }
    # Each folder on the way must be a real one, or a link could send the path elsewhere.
    folder='' rest=$path
    while [ "${rest#*/}" != "$rest" ]; do
        folder=$folder/${rest%%/*} rest=${rest#*/}
        [ ! -L "$work$folder" ] || { echo "$number"; continue 2; }
        if [ -L "$root$folder" ] || [ ! -d "$root$folder" ]; then
            rm -f "$root$folder" && mkdir "$root$folder"
        fi
        unlock "$root$folder"
    done
    if [ ! -L "$root/$path" ] && [ -d "$root/$path" ]; then chmod -R u+rwx "$root/$path"; fi
    if [ -L "$root/$path" ] || [ -d "$root/$path" ]; then rm -rf "${root:?}/$path"; fi
    mv -f "$work/$path" "$root/$path"
done < "$list"
printf %s "$locked" | while IFS= read -r line; do chmod "${line%% *}" "${line#* }"; done
