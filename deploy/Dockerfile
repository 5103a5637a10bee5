# From the top of the checkout:
#   docker build -f deploy/Dockerfile --target cpu -t edge:cpu .
#   docker build -f deploy/Dockerfile --target cuda -t edge:cuda .

FROM python:3.13-bookworm AS build
ENV PIP_NO_CACHE_DIR=1 PATH=/opt/edge/bin:$PATH
WORKDIR /source
COPY . .
RUN python -m venv /opt/edge

FROM build AS build-cpu
RUN pip install --constraint constraints.txt ".[hub,vision,text,otel]" \
    && pip uninstall --yes onnxruntime-gpu onnxruntime \
    && pip install --constraint constraints.txt onnxruntime

FROM build AS build-cuda
RUN pip install --constraint constraints.txt ".[cuda,hub,vision,text,otel]"

FROM python:3.13-slim-bookworm AS base
RUN useradd --system --uid 10001 --create-home --home-dir /var/lib/edge edge
ENV PATH=/opt/edge/bin:$PATH HOME=/var/lib/edge EDGE_STATE_DIR=/var/lib/edge/state EDGE_HOST=0.0.0.0
# It listens on every address, so it starts only with EDGE_API_KEY, or with this set to false.
ENV EDGE_REQUIRE_API_KEY=true
USER 10001
EXPOSE 8000 8001 8002
HEALTHCHECK --interval=10s --start-period=40m \
    CMD ["python", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', os.environ.get('EDGE_HTTP_PORT', 8000)); c.request('GET', '/v2/health/ready'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["edge"]
CMD ["serve"]

# CUDA and cuDNN come as wheels, and the NVIDIA Container Toolkit mounts the host's driver.
FROM base AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-cuda /opt/edge /opt/edge

FROM base AS cpu
COPY --from=build-cpu /opt/edge /opt/edge
