"""What each layer caches, where that lies in memory, and whose pages are interchangeable."""
