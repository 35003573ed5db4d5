# Python and Node, git, and a user who is not root.
ARG PYTHON_BASE=python:3.14-slim
ARG NODE_BASE=node:lts-slim

FROM ${NODE_BASE} AS node
RUN cd /usr/local && rm -rf include share bin/yarn* bin/docker-entrypoint.sh

FROM ${PYTHON_BASE}
COPY --from=node /usr/local/bin /usr/local/bin
COPY --from=node /usr/local/lib /usr/local/lib
RUN packages="git procps libatomic1"; \
    dpkg -s $packages >/dev/null 2>&1 || { \
        apt-get update \
        && apt-get install --yes --no-install-recommends ca-certificates $packages \
        && rm -rf /var/lib/apt/lists/*; }
RUN useradd --uid 10001 --user-group --create-home --shell /bin/bash sandbox \
    && install --directory --owner sandbox --group sandbox /workspace
USER sandbox
WORKDIR /workspace
RUN python --version && node --version && npm --version
