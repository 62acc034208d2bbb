"""The ES engine: evolution strategies, with the population spread over Ray workers."""
