"""The HTTP server. Only `settings` and `serving` can be imported without the `server` extra."""
