ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
RUN python -m venv /opt/kvrouter
WORKDIR /src
COPY pyproject.toml setup.py MANIFEST.in README.md constraints.txt ./
COPY charts/kvrouter/Chart.yaml charts/kvrouter/
COPY api api
COPY indexer indexer
COPY router router
RUN /opt/kvrouter/bin/pip install --no-cache-dir --constraint constraints.txt '.[gateway,tracing]'

FROM ${PYTHON_IMAGE}
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp kvrouter \
    && install -d -o kvrouter -g kvrouter /var/cache/kvrouter /var/lib/kvrouter
COPY --from=build /opt/kvrouter /opt/kvrouter
ENV PATH=/opt/kvrouter/bin:$PATH \
    HF_HOME=/var/cache/kvrouter \
    KVROUTER_HOST=0.0.0.0 \
    PYTHONUNBUFFERED=1
# A number, so that Kubernetes can check runAsNonRoot.
USER 10001:10001
EXPOSE 8080 9002 9003
ENTRYPOINT ["kvrouter"]
CMD ["serve"]
