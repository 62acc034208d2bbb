"""Where new answers come from: a server, or a model in this process."""
