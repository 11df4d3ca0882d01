# Both services' images. From the root of the checkout:
#   docker build -f deploy/Dockerfile --target berth -t berth .
#   docker build -f deploy/Dockerfile --target berth-sandbox -t berth-sandbox .

# Anything with cargo, or an image that already has both binaries in /tmp/out/bin.
ARG BUILD_IMAGE=rust:1.95-bookworm
# Anything with a C library as new as the build's, and CA certificates. No shell is needed.
ARG RUNTIME_IMAGE=gcr.io/distroless/cc-debian12

FROM ${BUILD_IMAGE} AS build
USER 65532:65532
ENV CARGO_HOME=/tmp/cargo CARGO_TARGET_DIR=/tmp/target
COPY --chown=65532:65532 . /source
RUN mkdir -p /tmp/out/bin /tmp/out/data \
    && if [ ! -x /tmp/out/bin/berth ]; then \
        cd /source && cargo build --release --locked -p berth -p berth-sandbox \
        && cp /tmp/target/release/berth /tmp/target/release/berth-sandbox /tmp/out/bin/; \
    fi

FROM ${RUNTIME_IMAGE} AS runtime
# A new volume inherits its owner from the directory that it is mounted on.
COPY --from=build --chown=65532:65532 /tmp/out/data /var/lib/berth
USER 65532:65532
WORKDIR /var/lib/berth
ENV HOME=/var/lib/berth BERTH_LOG_FORMAT=json

FROM runtime AS berth-sandbox
COPY --from=build /tmp/out/bin/berth-sandbox /usr/local/bin/
ENV BERTH_LISTEN=0.0.0.0:7421 BERTH_DATA_DIR=/var/lib/berth
EXPOSE 7421
ENTRYPOINT ["/usr/local/bin/berth-sandbox"]
CMD ["serve"]

FROM runtime AS berth
COPY --from=build /tmp/out/bin/berth /usr/local/bin/
ENV BERTH_LISTEN=0.0.0.0:7420
EXPOSE 7420
ENTRYPOINT ["/usr/local/bin/berth"]
CMD ["serve"]
