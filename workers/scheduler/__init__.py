"""Requests, pages, the prefix cache and the plan of a step. No device, clock or socket."""
