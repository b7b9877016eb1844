"""Plug-ins for serving engines. Each is loaded by its engine, and none by `import aiter_like`."""
