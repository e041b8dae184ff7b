# This file builds the images of the server and the worker. Run these commands in the repository's root:
#   docker build -f deploy/Dockerfile --target server -t headroom:0.1.0 .
#   docker build -f deploy/Dockerfile --target worker -t headroom-worker:0.1.0 .

FROM rust:1.93-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends libclang-dev
COPY . /source
RUN cargo install --locked --path /source/cli --root /usr/local

FROM debian:bookworm-slim AS base
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home headroom && install -d -o headroom /data /work
COPY --from=build /usr/local/bin/headroom /usr/local/bin/

# Actions use this image's compilers. To use other compilers, build on this image, or copy `headroom-worker` from `make
# dist` into an image of your own.
FROM base AS worker
RUN apt-get update && apt-get install -y --no-install-recommends g++ python3 unzip zip && rm -rf /var/lib/apt/lists/*
USER 1000
ENV HEADROOM_WORK_DIR=/work/headroom
ENTRYPOINT ["headroom", "worker"]

FROM base AS server
USER 1000
ENV HEADROOM_DATA_DIR=/data/headroom
EXPOSE 8980
ENTRYPOINT ["headroom", "server"]
CMD ["--auth", "--listen=0.0.0.0:8980"]
