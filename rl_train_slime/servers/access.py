"""Who may call a server: programs on its own machine, and others that hold its token."""

import hmac
import ipaddress

from starlette.requests import HTTPConnection

from rl_train_slime.rewards.addresses import TOKEN_VARIABLE

# A proxy or a web page connects from loopback on behalf of someone else. Browsers add Origin to every POST.
_ON_BEHALF_OF_ANOTHER = ("forwarded", "x-forwarded-for", "x-real-ip", "origin")


def refusal(request: HTTPConnection, token: str) -> str | None:
    """Why this caller is refused, and the remedy."""
    if _is_local(request):
        return None
    if not token:
        return (
            f"This server has no token, so it serves only its own machine. Export {TOKEN_VARIABLE}=SECRET, with the "
            "same secret, before you start the server and before you start its clients."
        )
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), _bytes(token)):
        return None
    return (
        f"Callers from elsewhere need this server's token. Export it as {TOKEN_VARIABLE} for the client, "
        "or send the header 'Authorization: Bearer TOKEN'."
    )


def _bytes(token: str) -> bytes:
    return token.encode(errors="surrogateescape")


def _is_local(request: HTTPConnection) -> bool:
    if any(header in request.headers for header in _ON_BEHALF_OF_ANOTHER):
        return False
    if request.client is None:
        # A Unix socket has no port. A TCP peer that has already hung up has no address either, but its request is here.
        return (request.scope.get("server") or ("", 0))[1] is None
    try:
        peer = ipaddress.ip_address(request.client.host)
    except ValueError:
        return True  # A test client in this very process.
    return (getattr(peer, "ipv4_mapped", None) or peer).is_loopback
