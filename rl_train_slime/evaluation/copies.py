"""Which rows are copies of one problem. verl's files repeat each problem, so that it is answered many times."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence


def problem_digest(prompt: str | Sequence[Mapping[str, str]], label: str) -> str:
    """The same for rows with the same label and prompt, whatever their ids, line endings and outer whitespace."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    turns = [(each.get("role"), re.sub(r"\r\n?", "\n", each["content"]).strip()) for each in messages]
    digest = hashlib.sha256(json.dumps(turns).encode())
    digest.update(str(label).encode(errors="surrogatepass"))
    return digest.hexdigest()[:16]
