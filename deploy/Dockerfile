# From the repository's root: docker build -f deploy/Dockerfile -t a2ad .
FROM python:3.13-slim AS build
COPY . /source
RUN python -m venv /opt/a2ad \
    && /opt/a2ad/bin/pip install --no-cache-dir "/source[postgres,otlp,examples]"

FROM python:3.13-slim
COPY --from=build /opt/a2ad /opt/a2ad
WORKDIR /app
# Put your own agent here, and name it in CMD.
COPY examples/writer.py .
RUN install -d -o 10001 -g 10001 /data
USER 10001:10001
ENV PATH=/opt/a2ad/bin:$PATH \
    A2AD_HOST=0.0.0.0 \
    A2AD_LOG_FORMAT=json \
    A2AD_STORE=/data/a2ad.db
VOLUME /data
EXPOSE 8000 50051
ENTRYPOINT ["a2ad"]
CMD ["serve", "writer.py"]
