# From the clone's root:  docker build -f launch/kubernetes/Dockerfile -t REGISTRY/vllm-nixl-connector:1 .
# This image has not been built by the project's tests.
ARG VLLM_IMAGE=vllm/vllm-openai:v0.35.0
FROM ${VLLM_IMAGE}
COPY pyproject.toml README.md LICENSE /opt/nixl-connector/
COPY nixl_connector /opt/nixl-connector/nixl_connector
COPY launch /opt/nixl-connector/launch
# vllm-router is for those who prefer it to `nixl-connector route`.
RUN python3 -m pip install --no-cache-dir /opt/nixl-connector vllm-router
