"""Private names of the scheduler's HTTP server and of its metrics."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import dask.config
from distributed import Scheduler
from tornado import web

#: Some of Dask's own routes. Whatever precedes one of them is the dashboard's prefix.
_LANDMARKS = ("/health$", "/metrics$", "/statics/(.*)$", "/json/counts.json$", "/eventstream$")


def url_prefix(scheduler: Scheduler) -> str:
    """The pattern of the dashboard's prefix, with no slash at its end. Dask does not keep it."""
    server = scheduler.http_application
    for rule in server.wildcard_router.rules:
        pattern: str = rule.matcher.regex.pattern  # type: ignore[attr-defined]
        for landmark in _LANDMARKS:
            if pattern.endswith(landmark):
                return pattern.removesuffix(landmark)
    return next((app.prefix for app in server.applications if hasattr(app, "prefix")), "")


def serves_info_pages(scheduler: Scheduler) -> bool:
    """Whether the server has Dask's pages of logs, tasks and stacks.

    This looks at the routes, because the setting may have changed since the server was made.
    """
    rules = scheduler.http_application.wildcard_router.rules
    return any(rule.target.__module__ == "distributed.http.scheduler.info" for rule in rules)


@contextmanager
def serving(scheduler: Scheduler, routes: Iterable[tuple[str, Any, Any]]) -> Iterator[None]:
    """Add routes under the dashboard's prefix, within the block."""
    prefix = url_prefix(scheduler)
    application = web.Application(
        [(f"{prefix}/{path}", handler, options) for path, handler, options in routes],
        log_function=lambda handler: None,  # An open page asks every second.
    )
    applications = scheduler.http_application.applications
    applications.insert(0, application)
    try:
        yield
    finally:
        applications.remove(application)


@contextmanager
def in_dashboard_menu(scheduler: Scheduler, page: str) -> Iterator[None]:
    """Within the block, the bar at the top of the dashboard links to ``page``."""
    pages: list[str] = []
    for server in scheduler.http_application.applications:
        # Only Bokeh's application has these attributes. Our page works without the link.
        with suppress(AttributeError, LookupError):
            context = next(iter(server._applications.values()))
            pages = context.application.handlers[0]._func.args[1]["pages"]
    pages.append(page)
    try:
        yield
    finally:
        pages.remove(page)


def is_scraped(scheduler: Scheduler) -> bool:
    """Whether the latest request for ``/metrics`` in this process came to this scheduler."""
    from distributed.http.scheduler.prometheus.core import PrometheusHandler

    collectors: Iterable[Any] = PrometheusHandler._collectors or ()
    return any(collector.server is scheduler for collector in collectors)


def metric_name(name: str) -> str:
    namespace = dask.config.get("distributed.dashboard.prometheus.namespace")
    return "_".join(filter(None, [namespace, "gang", name]))
