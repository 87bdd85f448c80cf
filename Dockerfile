FROM python:3.14-slim
COPY . /src
RUN pip install --no-cache-dir /src \
    && useradd --create-home --uid 10001 streamkm \
    && install -d -o streamkm /state \
    && cp -r /src/examples /home/streamkm/examples \
    && rm -r /src
USER streamkm
WORKDIR /home/streamkm
CMD ["streamkm", "--help"]
