"""Loaded into each example's Python: it may reach the test's servers alone, and tries are noted."""

import os
import sys
from urllib.parse import urlsplit

URLS = os.environ["OPENAI_BASE_URL"], os.environ.get("CO_API_URL")
SERVERS = [(url.hostname, url.port) for url in map(urlsplit, filter(None, URLS))]


def fence(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        address = arguments[1][:2]
    elif event == "socket.getaddrinfo":
        address = arguments[:2]
    else:
        return
    if address not in SERVERS:
        with open(os.environ["FENCE_LOG"], "a") as log:
            print(address, file=log)
        raise PermissionError(f"{address} is not the test's server")


sys.addaudithook(fence)
