# Python, git, and a user who is not root.
ARG PYTHON_BASE=python:3.14-slim

FROM ${PYTHON_BASE}
RUN set -e; \
    packages="git procps libatomic1"; \
    if ! dpkg -s $packages >/dev/null 2>&1; then \
        apt-get update; \
        apt-get install --yes --no-install-recommends ca-certificates $packages; \
        rm -rf /var/lib/apt/lists/*; \
    fi; \
    useradd --uid 10001 --user-group --create-home --shell /bin/bash sandbox; \
    python --version
USER sandbox
