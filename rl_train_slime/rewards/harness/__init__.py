"""The code that runs inside the sandbox, which the grader's own process never imports.

The tests run in the sandbox's judge, and the answer in a guest. `entries` names what each fork server serves.
"""
