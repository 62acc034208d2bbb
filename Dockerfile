ARG SLIME_TAG=latest
FROM slimerl/slime:${SLIME_TAG}

# Beside /root/slime, never over it: that would replace slime's own pyproject.toml.
WORKDIR /root/rl-train-slime
COPY . .

# The script installs the package on its first use, and replaces none of the image's own.
RUN bash scripts/run-glm4.sh test --dry-run > /dev/null
