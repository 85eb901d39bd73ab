"""The built-in tool that fetches a URL."""

from toolwave.dispatcher.builtin.web.fetch import WebFetch

__all__ = ["WebFetch"]
