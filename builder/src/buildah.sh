# shellcheck shell=sh
# Runs in the builder VM. It unpacks the build's files from standard input, and runs Buildah with its
# arguments. It leaves the image's files in /work/files.tar. Standard output gets the image's
# configuration, and standard error the log.
set -eu
exec 3>&1 >&2
storage=/cache/storage

mkdir -p /work/context /work/tmp /secrets /cache/mounts "$storage/overlay-containers"
# Buildah copies each secret into its container's folder, so that must not be on the cache's volume.
mount -t tmpfs tmpfs /secrets
mount -t tmpfs tmpfs "$storage/overlay-containers"
tar -x -C /
ln -s /cache/mounts /work/tmp/buildah-cache-0

# Buildah insists on finding its network helper, which `--network host` never runs.
ln -s /bin/false /work/netavark
cat >/etc/containers/containers.conf <<END
[engine]
helper_binaries_dir = ["/work"]
runtime = "crun"
[network]
network_backend = "netavark"
END
cat >/etc/containers/storage.conf <<END
[storage]
driver = "overlay"
graphroot = "$storage"
runroot = "/run/containers"
[storage.options.overlay]
skip_mount_home = "true"
END
export TMPDIR=/work/tmp

# Each base image is a disk, of which a step reads only what it uses. Buildah is given an image with a
# placeholder for a layer, and the disk is mounted over that layer's files.
for base in /work/bases/*; do
    [ -e "$base" ] || continue
    layer=$storage/overlay/${base##*/}/diff
    if ! grep -qs "${base##*/}" "$storage/overlay-images/images.json"; then
        buildah pull --quiet "dir:$base" >/dev/null
    fi
    mount -o bind "/bases/${base##*/}" "$layer"
done

buildah build --layers --format docker --pull=never --network host --cap-add AUDIT_WRITE,MKNOD,NET_RAW \
    --runtime-flag cgroup-manager=disabled --security-opt seccomp=unconfined --ignorefile /dev/null \
    --iidfile /work/id --file /work/Dockerfile "$@" /work/context 3>&-
buildah inspect --type image --format '{{printf "%s" .Config}}' "$(cat /work/id)" >&3
# With `--output`, the build above would pack the files of every stage.
mkdir /work/export
echo "FROM $(cat /work/id)" >/work/export/Dockerfile
buildah build --pull=never --network host --output type=tar,dest=/work/files.tar /work/export >/dev/null
