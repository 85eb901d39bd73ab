# From the repository's root: docker build -f deploy/Dockerfile -t toolwave:0.1.0 .
# With wheels from deploy/build-wheels.sh, add --build-context wheels=DIR, and nothing is compiled.
ARG BASE=python:3.15-slim-bookworm

FROM rust:1.100-slim-bookworm AS rust

# The wheels suit this Python and this glibc, so BASE must have the same.
FROM python:3.15-bookworm AS build
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH
COPY --from=rust /usr/local/rustup /usr/local/rustup
COPY --from=rust /usr/local/cargo /usr/local/cargo
RUN pip install --no-cache-dir uv==0.14.0
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/src/target deploy/build-wheels.sh /wheels

FROM scratch AS wheels
COPY --from=build /wheels /

FROM ${BASE}
RUN --mount=type=bind,from=wheels,target=/wheels \
    python3 -m venv --without-pip /opt/toolwave \
    && python3 -m pip --python /opt/toolwave/bin/python install \
        --quiet --no-cache-dir --no-index --no-compile /wheels/*.whl \
    && /opt/toolwave/bin/python -m compileall -q -j 0 -x /tests/ /opt/toolwave/lib \
    && install -d -m 700 -o 10001 -g 10001 /var/lib/toolwave
ENV PATH=/opt/toolwave/bin:$PATH HOME=/tmp TOOLWAVE_STATE_DIR=/var/lib/toolwave
USER 10001:10001
EXPOSE 7471 7472
ENTRYPOINT ["toolwave"]
CMD ["serve", "--listen", "0.0.0.0:7471"]
