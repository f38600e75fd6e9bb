#!/usr/bin/env bash
# Make a base image from Debian's packages, for a machine that cannot pull one: docker/base.sh NAME
# Needs root, debootstrap and buildah. Pass NAME to the Dockerfile as BASE.
set -euo pipefail

name=$1
container=$(buildah from scratch)
trap 'buildah rm "$container" > /dev/null' EXIT
root=$(buildah mount "$container")

debootstrap --variant=minbase --include=ca-certificates,python3-venv bookworm "$root"
rm -r "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/*

# pip in the image must trust what this machine trusts, such as a company's proxy.
certificates=/etc/ssl/certs/ca-certificates.crt
cp "$certificates" "$root$certificates"
printf '[global]\ncert = %s\n' "$certificates" > "$root/etc/pip.conf"

buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
buildah commit --format docker "$container" "$name"
