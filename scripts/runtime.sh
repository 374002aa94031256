# shellcheck shell=bash
# shellcheck disable=SC2154 # env.sh comes first.
# Installs what mvm needs to run. scripts/setup sources this, and `mvm setup` has it built in.

readonly passt_version=2025_06_11.0293c6f
readonly builder_packages=(buildah=1.43.0 crun=1.27 libsqlite)
readonly micromamba_url=https://github.com/mamba-org/micromamba-releases/releases/latest/download/micromamba-linux-64

say() { echo "setup: $*" >&2; }
fail() { say "$*" && exit 1; }
as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

refreshed=false
refresh_package_lists() {
    $refreshed || as_root apt-get update -qq >&2
    refreshed=true
}

install_packages() {
    local package missing=()
    for package in "$@"; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "installing the packages ${missing[*]}"
    refresh_package_lists
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# The packages that a package depends on, among those with a kernel's or its modules' files.
kernel_parts_of() {
    apt-cache depends --important "$1" 2>/dev/null |
        sed -n -E 's/^ *\|?Depends: (linux-(image|binary|modules)-[^ ]*[0-9]\.[0-9][^ ]*)$/\1/p'
}

# The kernel is only unpacked, so this machine's own kernel and boot loader stay as they are.
unpack_kernel() {
    compgen -G "$MVM_LINUX/boot/vmlinuz-*" >/dev/null && return
    refresh_package_lists
    local meta part parts=() deb
    for meta in linux-image-6.12-amd64 linux-image-amd64 linux-image-generic; do
        mapfile -t parts < <(kernel_parts_of "$meta")
        ((${#parts[@]} == 0)) || break
    done
    ((${#parts[@]})) || fail "found no kernel package; set MVM_LINUX to a root with a kernel"
    mapfile -t parts < <(for part in "${parts[@]}"; do echo "$part" && kernel_parts_of "$part"; done | sort -u)

    say "unpacking ${parts[*]} into $MVM_LINUX, as the kernel of guests and of the lab"
    (cd "$scratch" && apt-get download -qq -o APT::Sandbox::User=root "${parts[@]}") >&2
    for deb in "$scratch"/*.deb; do
        dpkg-deb --extract "$deb" "$scratch/linux"
    done
    mkdir -p "$MVM_LINUX"
    # The kernel goes last, since it marks the work as done.
    tar -C "$scratch/linux" --exclude ./boot -c . | tar -C "$MVM_LINUX" -x
    mkdir -p "$MVM_LINUX/boot"
    mv "$scratch"/linux/boot/vmlinuz-* "$MVM_LINUX/boot/"
}

# Usage: unpack_from_conda PREFIX PACKAGE=VERSION...
unpack_from_conda() {
    local micromamba
    micromamba=$(command -v micromamba) || micromamba=$scratch/micromamba
    if [[ ! -x $micromamba ]]; then
        say "downloading micromamba for that, and keeping none of it"
        curl --proto '=https' -fsSL -o "$micromamba" "$micromamba_url"
        chmod +x "$micromamba"
    fi
    HOME=$scratch "$micromamba" create -q -y -r "$scratch/mamba" -p "$1" \
        -c conda-forge --override-channels "${@:2}" >&2
}

# Usage: install_from_conda PROGRAM PACKAGE=VERSION. Keeps that one program, and nothing else.
install_from_conda() {
    local program=$1 package=$2
    [[ -x $mvm_tools/$program ]] && return
    say "installing $program from conda-forge in $mvm_tools"
    unpack_from_conda "$scratch/$program" "$package"
    mkdir -p "$mvm_tools"
    install "$scratch/$program/bin/$program" "$mvm_tools/$program.new"
    mv "$mvm_tools/$program.new" "$mvm_tools/$program"
}

# Makes the image in which `mvm build` runs Buildah, as `docker save` would write it.
install_builder() {
    local image=$mvm_data/builder prefix=$scratch/buildah root=$scratch/builder name
    [[ $(cat "$image/packages" 2>/dev/null) == "${builder_packages[*]}" ]] && return
    say "making the image of \`mvm build\` in $image, with Buildah from conda-forge"
    unpack_from_conda "$prefix" "${builder_packages[@]}"
    mkdir -p "$root"/{bin,etc/containers,lib,lib64,run,tmp,var/tmp} "$image"
    install /bin/busybox "$prefix"/bin/{buildah,crun} "$root/bin"
    for name in $(/bin/busybox --list); do
        [[ -e $root/bin/$name ]] || ln -s busybox "$root/bin/$name"
    done
    LD_LIBRARY_PATH=$prefix/lib ldd "$prefix"/bin/{buildah,crun} | awk '$2 == "=>" { print $3 }' | sort -u |
        xargs -d '\n' cp -L -f -t "$root/lib"
    cp -L /lib64/ld-linux-x86-64.so.2 "$root/lib64"
    cp "$prefix/etc/containers/policy.json" "$root/etc/containers"
    echo root:x:0:0::/root:/bin/sh >"$root/etc/passwd"
    install -D -m 644 -t "$root/etc/ssl/certs" /etc/ssl/certs/ca-certificates.crt
    tar -C "$root" --owner=0 --group=0 --mtime=@0 --sort=name -cf "$image/layer.tar" .
    # Overlayfs cannot keep its writes on the root, and so needs a volume.
    printf '{"config": {"Volumes": {"/work": {}}}, "rootfs": {"diff_ids": ["sha256:%.64s"]}}\n' \
        "$(sha256sum <"$image/layer.tar")" >"$image/config.json"
    echo '[{"Config": "config.json", "Layers": ["layer.tar"]}]' >"$image/manifest.json"
    echo "${builder_packages[*]}" >"$image/packages"
}

begin() {
    [[ $(uname -sm) == "Linux x86_64" ]] || fail "mvm runs on x86-64 Linux"
    command -v apt-get >/dev/null ||
        fail "this is for Debian and Ubuntu; elsewhere, install what \`mvm doctor\` finds missing"
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
}

# Usage: install_runtime [PACKAGE...]
install_runtime() {
    install_packages busybox-static ca-certificates curl e2fsprogs "$@"
    unpack_kernel
    # The passt of Debian 12 is too old to carry TCP correctly.
    install_from_conda passt "passt=$passt_version"
    install_builder
}
