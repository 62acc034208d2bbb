"""`--smoke`: the real launch for three steps, with a verdict on each stage and a projection of the whole run."""
