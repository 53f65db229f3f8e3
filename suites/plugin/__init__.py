"""The pytest plugin. `hooks` is the module that pytest loads."""
