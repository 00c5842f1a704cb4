# Adds stepring to a base image, and changes no package that the base has. See docs/deploy.md.
# BASE may be Python's image for a CPU, or vLLM's or vllm-ascend's of release 0.23.
ARG BASE=python:3.11
FROM $BASE

USER 0
RUN --mount=type=bind,target=/tmp/stepring,rw /tmp/stepring/container/install.sh
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/stepring stepring
COPY --chmod=755 container/entrypoint.sh /usr/local/bin/stepring-entrypoint

# A number, so that Kubernetes can tell that it is not root. torch needs USER under any other uid.
USER 10001
ENV HOME=/var/lib/stepring USER=stepring
WORKDIR /var/lib/stepring
ENTRYPOINT ["/usr/local/bin/stepring-entrypoint"]
CMD ["serve"]
