#!/bin/sh
# Runs in a copy of an outcome's baseline, and adds uploaded files to it. Reads three lines: a root,
# the folder with the session's current copy of that root, and a file that lists each upload under it
# as "NUMBER DIGEST PATH". Prints the numbers of the uploads that it could not add.
set -eu
read -r root
read -r work
read -r list

# Make every folder accessible. The baseline's folders get their modes back at the end.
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
    # The session may have changed the file since the upload. It cannot change this copy.
    found=$(digest "$work/$path")
    [ "${found%% *}" = "$sent" ] || { echo "$number"; continue; }
    # Every parent must be a real folder, or a symbolic link could redirect the path.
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
