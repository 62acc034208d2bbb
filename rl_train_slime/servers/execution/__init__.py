"""The server that runs tests. `whole_program` runs inside the sandbox, so nothing is imported here."""
