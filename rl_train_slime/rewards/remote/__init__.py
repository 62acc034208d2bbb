"""The reward servers' client: `client` queues answers, `fleet` decides where and when, and `connections` sends.

`chat_client` is for OpenAI-compatible servers instead.
"""
