"""The recipe for lwt-nano."""
