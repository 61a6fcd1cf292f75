# From the repository's root: docker build -f examples/deploy/Dockerfile -t chatspan .
FROM python:3.13-slim AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY sdk sdk
COPY core core
COPY bridges bridges
RUN python -m venv /opt/chatspan \
    && /opt/chatspan/bin/pip install --no-cache-dir ".[mcp,postgres,telemetry]"

FROM python:3.13-slim
RUN useradd --uid 10001 --no-log-init --create-home --home-dir /data chatspan
COPY --from=build /opt/chatspan /opt/chatspan
ENV PATH="/opt/chatspan/bin:$PATH"
USER 10001
# The settings, the .env, the store and the workspace.
WORKDIR /data
VOLUME /data
ENTRYPOINT ["chatspan"]
CMD ["run"]
