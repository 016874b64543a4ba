"""Text, templates, HTTP routes and the `lwt` command."""
