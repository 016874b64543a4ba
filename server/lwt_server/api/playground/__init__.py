"""The playground's files, by the path that each is served at."""

from importlib.resources import files
from pathlib import PurePath

MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
FILES = {
    "/" if file.name == "index.html" else f"/playground/{file.name}": file
    for file in files(__name__).iterdir()
    if PurePath(file.name).suffix in MEDIA_TYPES
}
