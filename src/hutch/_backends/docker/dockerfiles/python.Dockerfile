# Python, git, and a user who is not root.
ARG PYTHON_BASE=python:3.14-slim

FROM ${PYTHON_BASE}
RUN packages="git procps libatomic1"; \
    dpkg -s $packages >/dev/null 2>&1 || { \
        apt-get update \
        && apt-get install --yes --no-install-recommends ca-certificates $packages \
        && rm -rf /var/lib/apt/lists/*; }
RUN useradd --uid 10001 --user-group --create-home --shell /bin/bash sandbox \
    && install --directory --owner sandbox --group sandbox /workspace
USER sandbox
WORKDIR /workspace
RUN python --version
