ARG SLIME_TAG=latest
FROM slimerl/slime:${SLIME_TAG}

# Beside /root/slime, never over it: that would replace slime's own pyproject.toml.
WORKDIR /root/rl-train-slime
COPY . .

# Every package in the image is pinned to the version it has, so pip fails rather than replace one.
RUN python3 -m pip list --format=freeze --exclude-editable > /tmp/image-packages.txt \
    && python3 -m pip install --no-cache-dir --constraint /tmp/image-packages.txt --editable . \
    && rl-train plan glm4-kodcode > /dev/null
