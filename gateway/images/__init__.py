"""From the URL or data of an image to its pixels and its place in a prompt."""
