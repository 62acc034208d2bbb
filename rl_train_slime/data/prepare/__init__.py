"""`rl-train data prepare`: from a source's rows to a training file, a held-out file and a manifest."""
