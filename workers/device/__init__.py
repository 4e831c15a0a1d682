"""The one place that asks which device this is: its traits, memory, streams and transfers."""
