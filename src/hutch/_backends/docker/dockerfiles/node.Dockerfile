# Node, git, and a user who is not root.
ARG NODE_BASE=node:lts-slim

FROM ${NODE_BASE}
RUN packages="git procps libatomic1"; \
    dpkg -s $packages >/dev/null 2>&1 || { \
        apt-get update \
        && apt-get install --yes --no-install-recommends ca-certificates $packages \
        && rm -rf /var/lib/apt/lists/*; }
RUN useradd --uid 10001 --user-group --create-home --shell /bin/bash sandbox \
    && install --directory --owner sandbox --group sandbox /workspace
USER sandbox
WORKDIR /workspace
RUN node --version && npm --version
