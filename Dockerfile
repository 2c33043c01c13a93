FROM python:3.14-slim

WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY client client
COPY service service
COPY workers workers
RUN pip install --no-cache-dir --constraint constraints.txt . \
    && useradd --create-home parsgd \
    && install --directory --owner parsgd --mode 700 /data /secret /kernels

USER parsgd
WORKDIR /data
# Kernels are compiled for the host's CPU at the first start.
ENV PARSGD_HOME=/data NUMBA_CACHE_DIR=/kernels
EXPOSE 8000
CMD ["parsgd", "serve", "--host", "0.0.0.0"]
