"""Which rows are copies of one problem. verl's files repeat each problem, so that it is answered many times."""

import hashlib
import json
from collections.abc import Mapping, Sequence


def problem_digest(prompt: str | Sequence[Mapping[str, str]], label: str) -> str:
    """The same for rows with the same label and the same words in their prompts, whatever their ids."""
    text = prompt if isinstance(prompt, str) else " ".join(message["content"] for message in prompt)
    digest = hashlib.sha256(json.dumps(text.split()).encode())
    digest.update(str(label).encode(errors="surrogatepass"))
    return digest.hexdigest()[:16]
