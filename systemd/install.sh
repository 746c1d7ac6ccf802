#!/bin/sh
# Installs or upgrades sheetgate as a service. The configuration and the journal are never overwritten.
#   sudo systemd/install.sh           on JetPack 6 or 7, or on any Debian-like PC to inspect on the CPU
#   systemd/install.sh --stage DIR    only lays the unit, rules, sysctl file and configuration out under DIR
set -eu

here=$(cd "$(dirname "$0")" && pwd)
root=
case "$#:${1-}" in
    0:) ;;
    2:--stage) root=$2 ;;
    *) echo "usage: $0 [--stage DIR]" >&2; exit 2 ;;
esac

fail() {
    echo "install.sh: $*" >&2
    exit 2
}

# JetPack 6 is Jetson Linux 36, and JetPack 7 is 38 or later.
release=
if [ -f "$root/etc/nv_tegra_release" ]; then
    release=$(sed -n 's/^# R\([0-9][0-9]*\) .*/\1/p' "$root/etc/nv_tegra_release")
    [ "${release:-0}" -ge 36 ] || fail "Jetson Linux ${release:-of no known release} is too old. Flash JetPack 6 or 7."
fi

install_program() {
    [ "$(id -u)" = 0 ] || fail "run it as root."
    [ -f "$here/../pyproject.toml" ] || [ "$here" = /opt/sheetgate/share/sheetgate/systemd ] ||
        fail "the unit runs /opt/sheetgate. Install the wheel in a virtual environment there, and run that copy."
    apt-get update
    apt-get install --yes python3-venv libaravis-0.8-0 libsane1 fonts-urw-base35
    if [ -n "$release" ]; then
        python3 -c 'import tensorrt' || fail "JetPack's TensorRT is missing. Run: apt-get install nvidia-jetpack"
        apt-get install --yes build-essential python3-dev
    fi
    # Files are about to be replaced under it.
    if systemctl is-active --quiet sheetgate; then systemctl stop sheetgate; fi
    if [ ! -f "$here/../pyproject.toml" ]; then
        echo "Using the wheel that is installed in /opt/sheetgate."
    elif [ -n "$release" ]; then
        # TensorRT comes only from JetPack, whose extensions are built for numpy 1. PyCUDA compiles with nvcc.
        python3 -m venv --system-site-packages /opt/sheetgate
        PATH=/usr/local/cuda/bin:$PATH /opt/sheetgate/bin/pip install 'numpy<2' "$here/..[jetson]"
    else
        python3 -m venv /opt/sheetgate
        /opt/sheetgate/bin/pip install "$here/.."
    fi
    id sheetgate >/dev/null 2>&1 || useradd --system --user-group --home-dir /var/lib/sheetgate --shell /usr/sbin/nologin sheetgate
    for group in dialout video render scanner; do
        if getent group $group >/dev/null; then usermod --append --groups $group sheetgate; fi
    done
    install -d -o sheetgate -g sheetgate -m 2775 /srv/sheetgate/incoming /srv/sheetgate/jobs
    install -d -o sheetgate -g sheetgate -m 750 /var/lib/sheetgate
    ln -sf /opt/sheetgate/bin/sheetgate /usr/local/bin/sheetgate
}

lay_out_files() {
    install -D -m 644 "$here/sheetgate.service" "$root/etc/systemd/system/sheetgate.service"
    install -D -m 644 "$here/70-sheetgate.rules" "$root/etc/udev/rules.d/70-sheetgate.rules"
    install -D -m 644 "$here/60-sheetgate.conf" "$root/etc/sysctl.d/60-sheetgate.conf"
    config=$root/etc/sheetgate/sheetgate.yaml
    if [ ! -e "$config" ]; then
        install -D -m 644 "$here/sheetgate.yaml" "$config"
        # Named outright, so that a Jetson that loses TensorRT stops with an error.
        if [ -n "$release" ]; then sed -i 's/runtime: auto/runtime: tensorrt/' "$config"; fi
    fi
}

if [ -n "$root" ]; then
    lay_out_files
    exit
fi

install_program
lay_out_files
sh "$here/activate.sh"
echo "Installed. Edit $config, and then run:"
echo "  sudo -u sheetgate sheetgate check --config $config && sudo systemctl start sheetgate"
