"""lwt-server's sessions, on top of the openai SDK."""

from lwt_client.sessions import Session, SessionInfo, Sessions

__all__ = ["Session", "SessionInfo", "Sessions"]
