# BASE must hold nvcc, cuBLAS and cuRAND. The source comes through a Debian image, because
# NVIDIA's is not Debian.
ARG BASE=nvidia/cuda:12.8.1-devel-ubuntu24.04
ARG SOURCE_BASE=debian:bookworm-slim
FROM ${SOURCE_BASE} AS source
COPY recipe /build
WORKDIR /build
RUN sh source.sh checked.tar.xz $(ls given.tar.xz 2>/dev/null)

FROM ${BASE}
RUN apt-get update && apt-get install -y --no-install-recommends g++ make xz-utils \
    && rm -rf /var/lib/apt/lists/*
COPY --from=source /build /build
ARG ARCH
RUN cd /build && mkdir source \
    && tar -xf checked.tar.xz -C source --strip-components=1 --no-same-owner \
    && make -j"$(nproc)" STOCK=1 ARCH="$ARCH" && mv darknet /usr/local/bin/ && rm -r /build
USER 65534:65534
