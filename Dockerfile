# Any image with Python 3.11 or later and its venv module will do.
ARG BASE=python:3.13-slim

FROM ${BASE} AS build
COPY pyproject.toml constraints.txt README.md /source/
COPY app /source/app
RUN python3 -m venv /opt/corral \
 && /opt/corral/bin/pip install --no-cache-dir --constraint /source/constraints.txt '/source[cluster]' \
 && /opt/corral/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
COPY --from=build /opt/corral /opt/corral
RUN useradd --uid 10001 --no-create-home corral && install -d -o corral -m 700 /data
USER 10001
WORKDIR /data
ENV PATH=/opt/corral/bin:$PATH \
    XDG_DATA_HOME=/data \
    CORRAL_LISTEN=0.0.0.0:11435 \
    CORRAL_IMAGE=1
EXPOSE 11435
HEALTHCHECK --interval=10s --timeout=5s --start-period=10s CMD ["python", "-m", "app.boot.image"]
ENTRYPOINT ["corral"]
CMD ["serve"]
