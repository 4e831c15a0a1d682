"""How each family of models wants its images resized, tiled and written into a prompt."""
