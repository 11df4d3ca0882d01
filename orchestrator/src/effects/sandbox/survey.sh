# Describes the sandbox for the model. It delays a session's first step, so it starts few programs.
# shellcheck shell=sh disable=SC1091

[ -r /etc/os-release ] && . /etc/os-release
echo "System: ${PRETTY_NAME:-Linux}, $(uname -m). User: $USER (uid $(id -u)), with the home $HOME."

found='' missing=''
for name in bash git curl wget rg jq sqlite3 unzip make cmake gcc g++ clang python3 pip uv conda \
    node npm go cargo java mvn ruby perl php dotnet Rscript; do
    if command -v "$name" >/dev/null 2>&1; then
        case $name in
        python3) version=$(python3 -V 2>&1) && name="python3 ${version#Python }" ;;
        node) version=$(node -v 2>&1) && name="node ${version#v}" ;;
        esac
        found="$found, $name"
    else
        missing="$missing, $name"
    fi
done
echo "Programs: ${found#, }."
echo "Not installed: ${missing#, }."

if python=$(command -v python3); then
    packages=''
    for info in /usr/local/lib/python3*/dist-packages/*-info \
        "${python%/bin/*}"/lib/python3*/*-packages/*-info; do
        name=${info##*/} && name=${name%.*}
        case ${name%%-*} in
        setuptools | wheel | pytest | numpy | pandas | polars | scipy | matplotlib | seaborn | \
            openpyxl | [Pp]illow | requests | httpx | lxml | PyYAML | pyyaml | scikit_learn | torch | \
            [Dd]jango | [Ff]lask | fastapi)
            packages="$packages, $name"
            ;;
        esac
    done
    [ -z "$packages" ] || echo "Python packages include: ${packages#, }."
fi
# A sandbox allows only so many shells.
exit 0
