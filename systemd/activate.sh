#!/bin/sh
# The last step of install.sh: applies the installed files to the running system, and checks the serial drivers.
set -eu

udevadm control --reload
# usb is for USB3 cameras that are already plugged in.
udevadm trigger --subsystem-match=tty --subsystem-match=usb-serial --subsystem-match=usb
# Applies every file in order, so that a later file's larger rmem_max is kept.
systemctl restart systemd-sysctl
systemctl daemon-reload
systemctl enable sheetgate
if dpkg -s brltty >/dev/null 2>&1; then
    echo "brltty is installed, and seizes CH340 adapters. If the gate uses one, run: apt-get remove brltty"
fi
# ch34x is the name of the chip vendor's own driver.
if ! modinfo ch341 >/dev/null 2>&1 && ! modinfo ch34x >/dev/null 2>&1; then
    echo "This kernel has no ch341 module, so CH340 adapters and LCUS boards get no serial port."
    echo "If the gate uses one, build and install the module (CONFIG_USB_SERIAL_CH341=m)."
fi
