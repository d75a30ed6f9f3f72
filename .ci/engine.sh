# Sourced by .ci/run. Starts a private Docker daemon and gives it a Debian base image, on a
# machine that can pull no image. start_engine fails only when the daemon cannot start.
STATE=${CI_STATE:-/var/tmp/darknet-harness-ci}
export DOCKER_HOST=unix://$STATE/docker.sock
export DARKNET_HARNESS_BASE_IMAGE=darknet-harness-base:bookworm

start_engine() {
    mkdir -p "$STATE"
    docker info >/dev/null 2>&1 && return 0
    rm -f "$STATE/docker.pid" "$STATE/exec/containerd/containerd.pid"
    # No bridge and no firewall rules: the daemon leaves the machine's network alone.
    setsid dockerd --host "$DOCKER_HOST" --data-root "$STATE/data" --exec-root "$STATE/exec" \
        --pidfile "$STATE/docker.pid" --bridge=none --iptables=false --ip6tables=false \
        --ip-forward=false --ip-masq=false </dev/null >"$STATE/docker.log" 2>&1 &
    ENGINE_PID=$!
    for _ in $(seq 60); do
        docker info >/dev/null 2>&1 && return 0
        kill -0 "$ENGINE_PID" 2>/dev/null || break
        sleep 1
    done
    return 1
}

make_base_image() {
    import_base_image
    # The CUDA image fetches darknet's source in a stage that starts from this name.
    docker tag "$DARKNET_HARNESS_BASE_IMAGE" debian:bookworm-slim
}

import_base_image() {
    docker image inspect "$DARKNET_HARNESS_BASE_IMAGE" >/dev/null 2>&1 && return 0
    local sources=/etc/apt/sources.list.d/debian.sources
    [ -f "$sources" ] || sources=/etc/apt/sources.list
    # The image gets this machine's mirror and its settings for reaching it.
    apt-config dump | grep -E '^Acquire::(Check-|https?::Proxy)' >"$STATE/apt.conf" || true
    mmdebstrap --quiet --variant=apt --aptopt="$STATE/apt.conf" bookworm "$STATE/base.tar" "$sources"
    docker import "$STATE/base.tar" "$DARKNET_HARNESS_BASE_IMAGE"
    rm "$STATE/base.tar"
}
