# The ascend extra needs 3.14.
ARG PYTHON_VERSION=3.15
FROM python:${PYTHON_VERSION}-slim

# Such as [torch,video]
ARG EXTRAS=""
COPY . /opt/lowbit
RUN pip install --no-cache-dir "/opt/lowbit${EXTRAS}"

# The directories exist beforehand so that a volume mounted on one belongs to the user.
RUN useradd --create-home --uid 1000 lowbit && install -d -o lowbit /var/cache/lowbit /home/lowbit/huggingface
USER 1000
WORKDIR /home/lowbit
ENV LOWBIT_CACHE_DIR=/var/cache/lowbit NUMBA_CACHE_DIR=/var/cache/lowbit/numba HF_HOME=/home/lowbit/huggingface

# The image may run on another CPU than the one that builds it.
RUN lowbit compile --isa all

EXPOSE 8000
ENTRYPOINT ["lowbit"]
CMD ["--help"]
