ARG BASE=debian:bookworm-slim
FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev make xz-utils
COPY recipe /build
WORKDIR /build
ARG STOCK=0
RUN sh source.sh checked.tar.xz $(ls given.tar.xz 2>/dev/null) \
    && mkdir source && tar -xf checked.tar.xz -C source --strip-components=1 --no-same-owner \
    && make -j"$(nproc)" STOCK="$STOCK"

FROM ${BASE}
RUN apt-get update && apt-get install -y --no-install-recommends libopenblas0-pthread \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /build/darknet /usr/local/bin/darknet
USER 65534:65534
