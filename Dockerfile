# The digest, because a tag can move. With --build-arg SLIME_TAG=..., the last step checks that image's slime.
ARG SLIME_TAG=v0.3.1@sha256:2feaad36b157ee1f790f139aeb6d2669a466b914f28426f468df70b2324807a7
FROM slimerl/slime:${SLIME_TAG}

# Apptainer mounts the user's home folder, whose ~/slime and ~/.local would otherwise replace the image's packages.
ENV SLIME_HOME=/root/slime MEGATRON_HOME=/root/Megatron-LM PYTHONNOUSERSITE=1

WORKDIR /root/rl-train-slime
COPY . .

# An ordinary user must be able to read /root, and cannot write bytecode there.
RUN PIP_NO_CACHE_DIR=1 bash scripts/install.sh \
    && python3 -m compileall -q . \
    && chmod -R a+rX . \
    && chmod a+rx /root

RUN rl-train doctor --slime
