#!/bin/sh
# Runs where /workspace is the outcome's baseline, and replaces it with the agent's files, except for
# the protected paths. Reads a marker folder, the folder of the agent's files, whether to print a
# diff, and then the protected paths, one per line.
#
# Prints how many of the baseline's files differ, a line for each of the first of them ("C PATH" if
# changed, "D PATH" if deleted), an empty line, and the diff.
set -eu
read -r marker
read -r work
read -r wants_diff
mkdir "$marker" || { echo "the copy's container was restarted" >&2; exit 1; }
newline='
'
cat > "$marker/protected"
chmod u+rwx /workspace "$work"

# Lists the folder $1 with the `find` tests that follow it. Skips files that tools generate, and
# unreadable folders.
walk() (
    cd "$1" && shift
    find . \( -name .git -o -name __pycache__ -o -name .pytest_cache -o -type d ! -perm -500 \) \
        -prune -o "$@"
)
exists() { [ -e "$1" ] || [ -L "$1" ]; }
# Whether a missing path is inside an unreadable folder.
is_hidden() {
    above=$1
    until exists "$above"; do above=${above%/*}; done
    [ -d "$above" ] && { [ ! -r "$above" ] || [ ! -x "$above" ]; }
}

# Prints the changes that metadata shows, and lists the files whose content must be compared.
sort_out() {
    while IFS= read -r path; do
        old=/workspace/$path new=$work/$path
        if [ -L "$old" ] && [ -L "$new" ]; then
            [ "$(readlink "$old")" = "$(readlink "$new")" ] || printf 'C %s\n' "$path"
        elif [ -d "$old" ] && [ ! -L "$old" ]; then
            # A symbolic link could make the folder's files look identical to the baseline's.
            [ ! -L "$new" ] || printf 'C %s\n' "$path"
        elif ! exists "$new"; then
            if is_hidden "$new"; then mark=C; else mark=D; fi
            printf '%s %s\n' "$mark" "$path"
        elif [ -L "$old" ] || [ -L "$new" ] || [ ! -f "$new" ] ||
            { [ -r "$old" ] && [ ! -r "$new" ]; } || { [ ! -r "$old" ] && [ -r "$new" ]; } ||
            { [ -x "$old" ] && [ ! -x "$new" ]; } || { [ ! -x "$old" ] && [ -x "$new" ]; }; then
            printf 'C %s\n' "$path"
        elif [ -r "$old" ]; then
            printf '%s\n' "$path" >&3
        fi
    done
}
digests() { (cd "$1" && tr '\n' '\0' < "$marker/both" | xargs -0 -r sha256sum); }

walk /workspace ! -path "*$newline*" \( -type f -o -type l -o -type d \) -print > "$marker/all"
sort_out < "$marker/all" 3> "$marker/both" > "$marker/differ"
digests /workspace > "$marker/old"
digests "$work" > "$marker/new"
while IFS= read -r path && read -r old <&3 && read -r new <&4; do
    [ "$old" = "$new" ] || printf 'C %s\n' "$path"
done < "$marker/both" 3< "$marker/old" 4< "$marker/new" >> "$marker/differ"
# Names with a line break cannot go in a line-based list, so each is compared separately.
# shellcheck disable=SC2016
walk /workspace -path "*$newline*" -type f -exec sh -c '
    if [ ! -f "$1/$2" ]; then mark=D
    elif [ "$(sha256sum < "$2")" != "$(sha256sum < "$1/$2")" ]; then mark=C
    else exit 0; fi
    printf "%s %s" $mark "$2" | tr "\n" "?"; echo' sh "$work" {} \; >> "$marker/differ"

# Installed packages come last, so that they do not push other files past the limit.
sort -k 2 -o "$marker/differ" "$marker/differ"
wc -l < "$marker/differ"
{
    grep -a -v -e /node_modules/ -e /\\.venv/ "$marker/differ" || :
    grep -a -e /node_modules/ -e /\\.venv/ "$marker/differ" || :
} > "$marker/ranked"
head -c 300000 "$marker/ranked"
printf '\n\n'

# Makes paths accessible for the steps below. Prints "MODE PATH" for each one that it changes.
unlock() (
    cd "$1"
    find . \( -type d ! -perm -700 -o -type f ! -perm -400 \) \
        \( -path "*$newline*" -o -exec stat -c '%a %n' {} \; \) -exec chmod u+rwX {} \;
)
unlock /workspace > "$marker/old-modes"
unlock "$work" > "$marker/new-modes"

# Prints all names first and limits each file's diff, so that a large one cannot hide the others.
with_gnu_diff() {
    ln -s /workspace "$marker/before"
    ln -s "$work" "$marker/after"
    compare() {
        (cd "$marker" && diff -rN --no-dereference -x .git -x __pycache__ -x .pytest_cache \
            -x node_modules -x .venv "$@" before/ after/) || [ $? = 1 ]
    }
    compare -q
    compare -u > "$marker/diff"
    awk '/^diff /{n=0} {n+=length+1} n<20000{print; cut=0} n>=20000&&!cut++{print "[The rest of this file is cut.]"}' \
        "$marker/diff"
}
without_gnu_diff() {
    grep -a -v -e /node_modules/ -e /\\.venv/ "$marker/differ" > "$marker/names" || :
    walk "$work" \( -name node_modules -o -name .venv \) -prune -o -type f -print > "$marker/all"
    while IFS= read -r path; do
        exists "/workspace/$path" || printf 'A %s\n' "$path"
    done < "$marker/all" >> "$marker/names"
    echo 'The files that were added (A), changed (C) or deleted (D), then each before and after:'
    cat "$marker/names"
    head -n 1000 "$marker/names" | while IFS= read -r line; do
        show before /workspace "${line#? }"
        show after "$work" "${line#? }"
    done
}
show() {
    if [ -f "$2/$3" ] && [ ! -L "$2/$3" ] && [ -r "$2/$3" ]; then
        printf '\n=== %s, %s\n' "$3" "$1"
        head -c 10000 "$2/$3"
        [ "$(wc -c < "$2/$3")" -le 10000 ] || printf '\n[The rest of this file is cut.]\n'
    fi
}

if [ "$wants_diff" = true ]; then
    if diff --no-dereference /dev/null /dev/null 2> /dev/null; then
        with_gnu_diff
    else
        without_gnu_diff
    fi > "$marker/shown"
    head -c 200000 "$marker/shown"
    [ "$(wc -c < "$marker/shown")" -le 200000 ] || printf '\n[The rest of the diff is cut.]\n'
fi

# Python would run these in place of a protected file.
find "$work" -name __pycache__ -prune -exec rm -rf {} +

while IFS= read -r path; do
    # Every parent must be a real folder, or a symbolic link could redirect the path.
    folder=$work rest=$path
    while [ "${rest#*/}" != "$rest" ]; do
        folder=$folder/${rest%%/*} rest=${rest#*/}
        if [ -L "$folder" ] || [ ! -d "$folder" ]; then rm -f "$folder" && mkdir "$folder"; fi
    done
    rm -rf "${work:?}/$path"
    if [ -e "/workspace/$path" ] || [ -L "/workspace/$path" ]; then
        cp -a "/workspace/$path" "$work/$path"
    fi
done < "$marker/protected"

find /workspace -mindepth 1 -maxdepth 1 -exec rm -rf {} +
cp -a "$work/." /workspace

# Prints "in" for a path in a protected one, "above" for a folder that holds one, or else "apart".
relation() {
    found=apart
    while IFS= read -r protected; do
        case $1/ in "./$protected/"*) found=in && break ;; esac
        case ./$protected in "$1/"*) found=above ;; esac
    done < "$marker/protected"
    echo "$found"
}
# Restores the modes in the list $1 for the paths with the relation $2. Errors are ignored: they
# occur only for a path that is gone or is inside an inaccessible folder.
relock() {
    while IFS= read -r line; do
        [ "$(relation "${line#* }")" != "$2" ] || chmod "${line%% *}" "/workspace/${line#* }" || :
    done < "$1" 2> /dev/null
}
# A folder above a protected path stays accessible, or the agent could hide that path from the checks.
relock "$marker/old-modes" in
relock "$marker/new-modes" apart
