# A development box with the CUDA toolkit. compose.yaml mounts the clone at /warpsmith.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install --yes --no-install-recommends cmake git python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH VENV=/opt/venv

COPY requirements-dev.txt /tmp/
RUN pip install --no-cache-dir --requirement /tmp/requirements-dev.txt

WORKDIR /warpsmith
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN pip install --no-cache-dir --no-deps --editable . && touch /opt/venv/.ready

CMD ["bash"]
