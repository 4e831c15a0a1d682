"""The parts that take a hand in requests, each built only if it is on."""
