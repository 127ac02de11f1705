# One party, a site or the coordinator: CPU only, and not root. Its files are mounted at /work.
FROM python:3.11-slim AS build

# PyPI's torch for Linux brings several GB of CUDA libraries, and this index has it without them.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN python -m venv /opt/venv
RUN /opt/venv/bin/pip install --no-cache-dir --index-url "$TORCH_INDEX" torch torchvision
COPY . /source
RUN /opt/venv/bin/pip install --no-cache-dir /source

FROM python:3.11-slim
COPY --from=build /opt/venv /opt/venv
RUN groupadd --gid 10001 party && useradd --uid 10001 --gid party party \
    && install -d -o party -g party /work
# With HOME and USER set, it also runs under any other --user, and with a read-only root.
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp USER=party
USER 10001:10001
WORKDIR /work
ENTRYPOINT ["secure-fed"]
CMD ["--help"]
