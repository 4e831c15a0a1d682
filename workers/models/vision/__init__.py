"""Vision towers: from an image's pixels to what a language model reads in its place."""
