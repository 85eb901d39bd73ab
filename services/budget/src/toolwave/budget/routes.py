"""Which limits apply to a backend."""

from collections import defaultdict
from typing import NamedTuple

from yarl import URL

from toolwave.common.settings import Route, Settings
from toolwave.common.settings_sources import no_check
from toolwave.common.upstream import upstream_url
from toolwave.wire.errors import Reason, ToolwaveError


class NamedRoute(NamedTuple):
    name: str
    limits: Route


class Routes:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._listed = settings, settings.routes
        self._others = Route(**{n: getattr(settings, n) for n in Route.__struct_fields__})
        if settings.action == "compact" and not (settings.guarded or settings.routes):
            raise no_check("the action is compact, but the route")
        for route in (self._others, *self._listed.values()):
            if (route.retain_tokens or 0) >= (route.hard_ceiling_tokens or 10**10):
                problem = "retain_tokens must be well below hard_ceiling_tokens; lower it"
                raise ToolwaveError(Reason.INVALID_SETTING, problem)
        self._by_backend: dict[str, dict[str, str]] = defaultdict(dict)
        for name, route in settings.routes.items():
            if route.upstream:
                url = upstream_url(route.upstream)
                self._by_backend[_backend_name(url)][_base(url.path)] = name

    def find(self, name_or_url: str, path: str = "") -> NamedRoute:
        """Of several routes on one host and port, the one with the longest fitting path holds."""
        name = name_or_url or "default"
        if "://" in name:
            url = upstream_url(name)
            name, path = _backend_name(url), f"{url.path.rstrip('/')}{path}/"
            listed = self._by_backend.get(name, {})
            fitting = [base for base in listed if len(listed) == 1 or path.startswith(base)]
            name = listed[max(fitting, key=len)] if fitting else name
        return NamedRoute(name, self._listed.get(name, self._others))

    def chosen(self) -> tuple[NamedRoute, str]:
        """The route and URL that `--route` and `--upstream` name."""
        name, url = self._settings.route, self._settings.upstream
        if name and name not in self._listed:
            known = ", ".join(self._listed) or "none"
            problem = f"there is no [routes.{name}] in the settings file; it has {known}"
            raise ToolwaveError(Reason.INVALID_SETTING, problem)
        url = url or (self._listed[name].upstream if name else None)
        if not url:
            problem = "no backend is named; add its URL, as in --upstream http://127.0.0.1:8080"
            raise ToolwaveError(Reason.INVALID_SETTING, problem)
        return self.find(name or str(upstream_url(url))), url


def _base(path: str) -> str:
    return path.rstrip("/").removesuffix("/v1") + "/"


def _backend_name(url: URL) -> str:
    return str(url.host_port_subcomponent).replace("localhost:", "127.0.0.1:", 1)
