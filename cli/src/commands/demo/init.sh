#!/bin/busybox sh
# shellcheck shell=dash
# The demo's guest: one process whose state exists only in its memory. It answers each word on
# the console with a secret that it drew at boot, and all the words that it has heard.
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
stty -echo

secret=$(head -c 4 /dev/urandom | xxd -p)
heard=
echo ready
while read -r word; do
    heard="$heard $word"
    echo "secret $secret, heard$heard"
done
