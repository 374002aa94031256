# The template for E2B's code interpreter SDK:
#
#     mvm build -t code-interpreter --ready-port 49999 --warm /health --memory 1G examples/code-interpreter
#     mvm e2b --listen 3000 --token-file keys --template code-interpreter-v1=code-interpreter
#
# Another base needs Python 3.11 or later, and bash. With no PACKAGES, it needs IPython too.
ARG BASE=python:3.13-slim
FROM ${BASE}
ARG PACKAGES="ipython matplotlib numpy pandas"
RUN if [ -n "$PACKAGES" ]; then pip install --no-cache-dir $PACKAGES; fi
COPY server.py worker.py /opt/code-interpreter/
WORKDIR /home/user
CMD ["python3", "/opt/code-interpreter/server.py"]
