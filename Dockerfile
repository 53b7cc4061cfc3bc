# The Python for which constraints.txt pins its versions.
FROM python:3.11-slim-bookworm AS build

COPY . /source
ARG EXTRAS=production,aws,kubernetes,parquet
# Numba knows compiled code by its source's time, of which a layer keeps only the whole seconds.
RUN python -m venv /opt/gpuplan \
    && /opt/gpuplan/bin/pip install --no-cache-dir --constraint /source/constraints.txt "/source[${EXTRAS}]" \
    && touch --date=@1000000000 /opt/gpuplan/lib/python*/site-packages/planner/engine/kernels/*.py


FROM python:3.11-slim-bookworm

RUN useradd --uid 10001 --create-home gpuplan \
    && install --directory --owner gpuplan --mode 700 /data /var/cache/gpuplan
COPY --from=build /opt/gpuplan /opt/gpuplan
ENV PATH=/opt/gpuplan/bin:$PATH \
    GPUPLAN_HOME=/data \
    GPUPLAN_LOG_FORMAT=json \
    NUMBA_CACHE_DIR=/var/cache/gpuplan \
    PYTHONUNBUFFERED=1
USER 10001
WORKDIR /data

# Compiles the optimizer. On another kind of processor it compiles again, at the first start.
RUN python -c "from planner.engine import warm_up; warm_up()"

VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=2m \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/healthz'); assert c.getresponse().status == 200"]
ENTRYPOINT ["gpuplan"]
CMD ["serve", "--host", "0.0.0.0"]
