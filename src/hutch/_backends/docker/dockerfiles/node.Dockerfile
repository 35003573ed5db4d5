# Node, git, and a user who is not root.
ARG NODE_BASE=node:lts-slim

FROM ${NODE_BASE}
RUN set -e; \
    packages="git procps libatomic1"; \
    if ! dpkg -s $packages >/dev/null 2>&1; then \
        apt-get update; \
        apt-get install --yes --no-install-recommends ca-certificates $packages; \
        rm -rf /var/lib/apt/lists/*; \
    fi; \
    useradd --uid 10001 --user-group --create-home --shell /bin/bash sandbox; \
    node --version; npm --version
USER sandbox
