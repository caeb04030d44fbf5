"""Fetching the scheduler's pages, and reading HTML."""

import urllib.error
import urllib.request
from html.parser import HTMLParser

NASTY = "<script>x</script>\"'&\n\x1b[31m\u202e\ud800"
ESCAPED = "<script>x</script>\"'&\\n\\x1b[31m\\u202e\\ud800"


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def url(client, path):
    return f"http://127.0.0.1:{client.cluster.scheduler.http_server.port}{path}"


def get(client, path, method="GET"):
    """The response, also if its status is an error."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return opener.open(urllib.request.Request(url(client, path), method=method), timeout=60)
    except urllib.error.HTTPError as error:
        return error


def fetch(client, path, method="GET"):
    with get(client, path, method) as response:
        return response.status, response.read().decode()
