"""The routes: a folder for each dialect, a file for each other group, and `base/` under all."""
