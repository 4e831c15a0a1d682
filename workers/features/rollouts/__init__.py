"""What a trainer needs of a worker: new weights, a pause, and its memory."""
