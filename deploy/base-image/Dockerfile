# berth-base: the default image for sandboxes.
# It contains no Berth code. The guest is copied into each container as it is created.
ARG BASE=debian:bookworm-slim
FROM ${BASE}
COPY packages finish /tmp/recipe/
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive xargs -a /tmp/recipe/packages apt-get install -y --no-install-recommends \
    && sh /tmp/recipe/finish \
    && rm -rf /tmp/recipe
ENV LANG=C.UTF-8
CMD ["bash"]
