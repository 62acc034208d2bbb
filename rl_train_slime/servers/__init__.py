"""The two HTTP servers. Their client is in `rewards`."""
