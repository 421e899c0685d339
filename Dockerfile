# One image for the controller and the kubelet plugin. The NVIDIA driver's libraries come from the node.
FROM python:3.12-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/aliquot && /opt/aliquot/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.12-slim
COPY --from=build /opt/aliquot /opt/aliquot
ENV PATH=/opt/aliquot/bin:$PATH
USER 65532:65532
ENTRYPOINT ["aliquot"]
